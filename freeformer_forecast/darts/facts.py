"""What training fixed, beside the weights."""

from typing import Any, TypedDict

KINDS = ("series", "past_covariates", "future_covariates", "static_covariates")


class Facts(TypedDict):
    """Plain values, so that Darts' safe loader takes them. A fit replaces them, never edits."""

    blueprint: dict[str, Any]
    """The network's."""
    columns: dict[str, list[list[str]]]
    """For each kind, the lists of names that training has seen, each in the network's order."""
    clock: dict[str, Any] | None
    """The fields of the `Clock` that the calendar cycles run on, if there are any."""
    seen: dict[str, float]
    """The last "time" (in seconds since 1970) or integer "step" that a fit has trained on."""
    summary: dict[str, Any] | None
    """The fields of the last fit's `Summary`. None while a fit is under way."""


def no_facts() -> Facts:
    columns: dict[str, list[list[str]]] = {kind: [] for kind in KINDS}
    return Facts(blueprint={}, columns=columns, clock=None, seen={}, summary=None)
