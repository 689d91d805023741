"""A file fetched once into a cache, from the first mirror that has it intact."""

from collections.abc import Callable, Sequence
from pathlib import Path

WRONG_CHECKSUM = "wrong checksum, so it is damaged or belongs to another dataset"
_RETRIES = 2  # for each mirror


def download(
    folder: Path, name: str, mirrors: Sequence[str], *, check: Callable[[Path], object], advice: str
) -> Path:
    """The file `name` in the cache `folder`. `check` raises a ValueError for a damaged download.

    pooch shows the progress, and tries again after a failure.
    """
    import pooch
    import requests

    def checked(url: str, temporary: str, cache: pooch.Pooch) -> None:
        """pooch moves the temporary file into the cache only if this returns."""
        pooch.HTTPDownloader(progressbar=True, timeout=20, chunk_size=2**16)(url, temporary, cache)
        check(Path(temporary))

    failures = []
    for mirror in mirrors:
        try:
            cache = pooch.Pooch(folder, mirror, {name: None}, retry_if_failed=_RETRIES)
            return Path(cache.fetch(name, downloader=checked))
        except requests.RequestException as error:
            cause = (
                "the connection failed" if error.response is None else f"HTTP {error.response.status_code}"
            )
            failures.append(f"{mirror}: {cause}")
        except ValueError as error:
            failures.append(f"{mirror}: {error}")
    raise ConnectionError(
        f"Could not download {name} ({'; '.join(failures)}). Check the network, or {advice}."
    )
