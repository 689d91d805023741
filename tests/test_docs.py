"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.builders import import_nnx

ROOT = Path(__file__).parents[1]
PAGES = {
    str(p.relative_to(ROOT)): p.read_text("utf-8")
    for p in [ROOT / "README.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.float32
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in re.findall(r"^```python\n(.*?)^```", PAGES[page], re.S | re.M):
        if "import nnx" in block:
            import_nnx()
        exec(compile(block, page, "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([\w./-]+\.\w+|[\w./-]+/)(?:#[\w-]*)?\)", PAGES[page])
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []
