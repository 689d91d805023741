"""Run records of versions 1 and 2, as those of version 3. All here works on plain JSON."""

from typing import Any

# Both have changed their steps since version 2.
_CHANGED_OPTIMIZERS = ("kfac", "ng")
_KEYWORDS = (
    *("optimizer", "penalty", "name", "rate", "strength", "emphasis", "unit_trace", "damping", "steps"),
    *("schedule", "fresh", "online", "estimator", "loss", "joint", "options", "replay", "mask_unseen"),
    *("head", "expand", "skip", "transport", "covariance", "frozen", "strategy", "hyperparameters"),
)


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A record of version 1 or 2 as one of version 3. It has no identities, since it stored none.

    Version 2 only added fields to version 1, and the default of each but `whole_heads` is what version 1 did.
    """
    new = {name: value for name, value in record.items() if name != "revisions"}
    try:
        changed = [
            method["name"]
            for method in record["methods"]
            if method["optimizer"] in _CHANGED_OPTIMIZERS and method.get("frozen") is not True
        ]
        if record["version"] == 1:
            settings = record["settings"]
            new["whole_heads"] = (settings.get("stream"), settings.get("scenario")) == ("given", "task")
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("its settings or its methods cannot be read") from error
    return new | {"version": 3, "outdated": changed}


def same_source(stored: str | None, label: str | None) -> bool:
    """Whether two labels of a user's code agree. Those of versions 1 and 2 end in further digests."""
    return str(stored).startswith(str(label))


def in_order_of_version_2(method: dict[str, Any]) -> dict[str, Any]:
    """A method's keywords in the order that named its default folder, so that a command finds that again."""
    return {name: method[name] for name in _KEYWORDS if name in method} | method
