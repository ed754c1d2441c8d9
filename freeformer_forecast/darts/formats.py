"""The saved format's version, and how earlier ones become the current one.

Weights that a format lacks are filled in by the modules that own them, so that a plain
``state_dict`` opens too.
"""

from typing import Any

FORMAT_VERSION = 7


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version}, by a newer freeformer_forecast. This one "
            f"reads formats up to {FORMAT_VERSION}. Upgrade the package."
        )


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Bring a Lightning checkpoint up to date, in place."""
    version = checkpoint.get("format_version", 1)
    check_format(version)
    if version < 4 and "optimizer_states" in checkpoint:
        # These list the weights by position, and the positions have changed. A run that resumes
        # keeps its weights and its epoch, and starts its optimiser afresh.
        checkpoint["optimizer_states"], checkpoint["lr_schedulers"] = [], []
    if version < 5 and "callbacks" in checkpoint:
        # The search had other stages, so it starts afresh too.
        checkpoint["callbacks"].pop("WeightSelection", None)
    if version < 7 and (selection := checkpoint.get("callbacks", {}).get("WeightSelection")):
        # The start had other weights, so a refit keeps the one that the search had.
        selection["final_start"] = []
