"""The attention matrices of a network, their ranks and their plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.bases import branch_names
from freeformer_forecast.nn.encoder import Block

MOST_LABELS = 21
LONGEST_LABEL = 18
COLOURS = {"softmax": "tab:blue", "learned": "tab:orange", "combined": "black"}


def _singular_values(matrix: pd.DataFrame) -> Any:
    values = np.linalg.svd(matrix.to_numpy(np.float64), compute_uv=False)
    return values / values[0]


def _rank_tolerance(size: int) -> float:
    return size * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class AttentionReport:
    """Each attention layer's matrices, averaged over its heads.

    Attributes
    ----------
    matrices
        A variates × variates frame for each (branch, layer, kind). A row says where its variate
        looks. The kinds are "softmax" (A), "learned" (softplus(B)) and "combined".
    """

    matrices: dict[tuple[str, int, str], pd.DataFrame]

    @property
    def ranks(self) -> pd.DataFrame:
        """``rank``, ``effective_rank`` and ``learned_share``, by branch, layer and matrix.

        The rank counts the singular values above float32's rounding. The effective rank is the
        exponential of their entropy. The share is the learned term's part of the layer's weights.
        """
        rows, shares = {}, self.learned_share
        for key, matrix in self.matrices.items():
            values = _singular_values(matrix)
            portions = values[values > 0] / values.sum()
            rows[key] = {
                "rank": int((values > _rank_tolerance(len(values))).sum()),
                "effective_rank": float(np.exp(-(portions * np.log(portions)).sum())),
                "learned_share": shares[key[:2]],
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis(
            ["branch", "layer", "matrix"]
        )

    @property
    def learned_share(self) -> pd.Series:
        """For each branch and layer, the learned term's mean part of a row of combined weights."""
        shares = {key[:2]: 0.0 for key in self.matrices}
        for (branch, layer, kind), matrix in self.matrices.items():
            if kind == "learned":
                totals = matrix.to_numpy().sum(1)
                shares[branch, layer] = float((totals / (1 + totals)).mean())
        return pd.Series(shares, name="learned_share").rename_axis(["branch", "layer"])

    def ordered(self, names: Sequence[Any]) -> Self:
        return type(self)({key: m.loc[names, names] for key, m in self.matrices.items()})

    def plot(self) -> Figure:
        """A row for each branch and layer: the heat maps, then their singular values."""
        shares = self.learned_share
        kinds = list(dict.fromkeys(kind for _, _, kind in self.matrices))
        size = (4.2 * (len(kinds) + 1), 3.7 * len(shares))
        figure, rows = plt.subplots(
            len(shares), len(kinds) + 1, figsize=size, squeeze=False, layout="constrained"
        )
        for (*maps, curves), ((branch, layer), share) in zip(rows, shares.items(), strict=True):
            for axes, kind in zip(maps, kinds, strict=True):
                matrix = self.matrices[branch, layer, kind]
                _heat_map(axes, matrix, f"{branch}, layer {layer}: {kind}")
                values = _singular_values(matrix)
                curves.semilogy(
                    np.arange(1, len(values) + 1),
                    values.clip(min=1e-9),
                    "--" if kind == "combined" else "-",
                    marker="." if len(values) <= MOST_LABELS else "",
                    color=COLOURS[kind],
                    label=kind,
                )
            curves.axhline(_rank_tolerance(len(values)), color="grey", ls=":", label="rounding")
            curves.set(title=f"learned share {share:.1%}", xlabel="singular value's number")
            curves.set_ylabel("relative to the largest")
            curves.legend(fontsize="small")
        return figure


def _heat_map(axes: Axes, matrix: pd.DataFrame, title: str) -> None:
    values = matrix.to_numpy()
    # A few large weights would leave all the others one colour.
    top = np.quantile(values, 0.995) if len(values) > MOST_LABELS else values.max()
    image = axes.imshow(
        values, norm=PowerNorm(0.7, 0, top or values.max()), interpolation="nearest"
    )
    axes.figure.colorbar(image, shrink=0.8, extend="max" if top < values.max() else "neither")
    ticks = range(0, len(matrix), -(-len(matrix) // MOST_LABELS))
    names = (str(matrix.index[tick]) for tick in ticks)
    labels = [n if len(n) <= LONGEST_LABEL else n[: LONGEST_LABEL - 1] + "…" for n in names]
    as_text: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": "x-small"}
    axes.set_xticks(ticks, labels, rotation=90, **as_text)
    axes.set_yticks(ticks, labels, **as_text)
    axes.set_title(title)


@torch.no_grad()
def explain(
    network: FreEformer, inputs: Sequence[Tensor | None], names: Sequence[Any]
) -> AttentionReport:
    """The report for a network in evaluation mode, averaged over the windows of ``inputs``."""
    seen: list[dict[str, Tensor]] = []

    def record(block: Any, arguments: tuple[Tensor, ...]) -> None:
        attention = block.attention
        softmax = torch.stack(
            [attention.softmax_weights(one[None])[0].mean(0) for one in arguments[1]]
        ).mean(0)
        seen.append({"softmax": softmax})
        if attention.learned is not None:
            seen[-1]["learned"] = attention.learned.matrix(len(softmax))
        seen[-1]["combined"] = (
            softmax if attention.learned is None else attention.learned.combine(softmax)
        )

    blocks = [module for module in network.modules() if isinstance(module, Block)]
    hooks = [block.register_forward_pre_hook(record) for block in blocks]
    try:
        network(*inputs)
    finally:
        for hook in hooks:
            hook.remove()
    config = network.config
    branches = branch_names(config.basis, config.branches)
    places = [(branch, layer) for branch in branches for layer in range(config.n_layers)]
    return AttentionReport(
        {
            (*place, kind): pd.DataFrame(matrix.cpu().numpy(), names, names)
            # A hedged network goes on to the windows upside down.
            for place, matrices in zip(places, seen[: len(places)], strict=True)
            for kind, matrix in matrices.items()
        }
    )
