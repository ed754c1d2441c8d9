"""Draw names as they are. matplotlib reads $ as mathematics, and skips labels that begin with _."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def shortened(name: Any, length: int = 18) -> str:
    text = str(name)
    return text if len(text) <= length else text[: length - 1] + "…"


def plain_legend(axes: Axes, curves: Sequence[Any], names: Sequence[Any], **options: Any) -> None:
    legend = axes.legend(curves, [" "] * len(curves), fontsize="small", **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=shortened(name, 32), **PLAIN)
