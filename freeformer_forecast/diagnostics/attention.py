"""The attention matrices of a network, their ranks, the leaders, and their plot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from freeformer_forecast.diagnostics.labels import PLAIN, shortened
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.bases import branch_names
from freeformer_forecast.nn.encoder import Block
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.leaders import Leaders

MOST_LABELS = 21
MOST_CELLS = 100
MOST_BARS = 15
LEADER_COLUMNS = ["variate", "leader", "lag", "weight"]
COLOURS = {"softmax": "tab:blue", "learned": "tab:orange", "combined": "black"}


def _singular_values(matrix: pd.DataFrame) -> Any:
    values = np.linalg.svd(matrix.to_numpy(np.float64), compute_uv=False)
    return values / (values[0] or 1)


def _rank_tolerance(size: int) -> float:
    return size * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class AttentionReport:
    """Each attention layer's matrices, averaged over its heads, and each variate's leaders.

    Attributes
    ----------
    matrices
        A variates × variates frame for each (branch, layer, kind). A row says where its variate
        looks. The kinds are "softmax" (A), "learned" (softplus(B)) and "combined".
    leaders
        A row for each link that `fit` found: a surprise in ``leader``, which is another variate
        or a past covariate, tends to reach ``variate`` after ``lag`` steps. ``weight`` is the
        link's share of the variate's attention, and its strongest link comes first. Leading is
        not causing: both may follow something else.
    """

    matrices: dict[tuple[str, int, str], pd.DataFrame]
    leaders: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=LEADER_COLUMNS))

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
        """The report with its variates in the order of ``names``."""
        places = {name: place for place, name in enumerate(names)}
        order = np.argsort([places[name] for name in self.leaders["variate"]], kind="stable")
        matrices = {key: matrix.loc[names, names] for key, matrix in self.matrices.items()}
        return type(self)(matrices, self.leaders.iloc[order].reset_index(drop=True))

    def plot(self) -> Figure:
        """A row of heat maps and singular values for each branch and layer, then the leaders."""
        shares = self.learned_share
        kinds = list(dict.fromkeys(kind for _, _, kind in self.matrices))
        n_rows = len(shares) + (not self.leaders.empty)
        figure = plt.figure(figsize=(4.2 * (len(kinds) + 1), 3.7 * n_rows), layout="constrained")
        grid = figure.add_gridspec(n_rows, 1)

        def row_of(row: int, count: int) -> list[Axes]:
            cells = grid[row].subgridspec(1, count)
            return [figure.add_subplot(cells[place]) for place in range(count)]

        rows = [row_of(row, len(kinds) + 1) for row in range(len(shares))]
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
        if not self.leaders.empty:
            _plot_leaders(self.leaders, *row_of(-1, 2))
        return figure


def _heat_map(axes: Axes, matrix: pd.DataFrame, title: str) -> None:
    # A cell shows the largest of a block of weights, since a lone pixel would not be seen.
    count, block = len(matrix), -(-len(matrix) // MOST_CELLS)
    weights = torch.tensor(matrix.to_numpy())
    cells = F.max_pool2d(weights[None], block, ceil_mode=True)[0].numpy()
    # A few large weights would leave all the others one colour.
    top = np.quantile(cells[cells > 0], 0.99) if count > MOST_LABELS else cells.max()
    edge = block * len(cells) - 0.5
    image = axes.imshow(
        cells,
        cmap="Blues",
        norm=PowerNorm(0.7, 0, top),
        interpolation="nearest",
        extent=(-0.5, edge, edge, -0.5),
    )
    axes.figure.colorbar(image, shrink=0.8, extend="max" if top < cells.max() else "neither")
    ticks = range(0, count, -(-count // MOST_LABELS))
    labels = [shortened(matrix.index[tick]) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize="x-small", **PLAIN)
    axes.set_yticks(ticks, labels, fontsize="x-small", **PLAIN)
    axes.set_title(title)


def _plot_leaders(leaders: pd.DataFrame, bars: Axes, lags: Axes) -> None:
    strongest = leaders.nlargest(MOST_BARS, "weight")
    labels = [
        f"{shortened(link.leader)} → {shortened(link.variate)}, lag {link.lag}"
        for link in strongest.itertuples()
    ]
    bars.barh(range(len(labels)), strongest["weight"])
    bars.set_yticks(range(len(labels)), labels, fontsize="small", **PLAIN)
    bars.set_ylim(max(len(labels), 5) - 0.5, -0.5)
    bars.set(title=f"leaders: the strongest {len(labels)} of {len(leaders)} links", xlabel="weight")
    counts = leaders["lag"].value_counts()
    lags.bar(counts.index, counts)
    lags.set(title="all links by lag", xlabel="lag, in steps", ylabel="links")
    lags.locator_params(integer=True, min_n_ticks=1)


def _leaders(
    network: FreEformer, variates: Tensor | None, names: Sequence[Any], past_names: Sequence[Any]
) -> pd.DataFrame:
    rows = []
    if isinstance(network.leaders, Leaders):
        columns = network.columns(None if variates is None else variates[:1])
        located = network.leaders.locate(columns)[0]
        strengths = F.softplus(columns["link_logits"][0]) * F.pad(located > 0, (1, 0), value=True)
        weights = strengths[:, 1:] / (1 + strengths.sum(-1, keepdim=True))
        numbered = (f"past covariate {number}" for number in range(network.leaders.n_covariates))
        sources = [None, *(list(past_names) or numbered), *names]
        fields = (part.tolist() for part in (located, columns["lags"][0], weights))
        for name, *links in zip(names, *fields, strict=True):
            by_weight = sorted(zip(*links, strict=True), key=lambda link: -link[-1])
            rows += [(name, sources[number], *link) for number, *link in by_weight if number]
    return pd.DataFrame(rows, columns=LEADER_COLUMNS).astype({"lag": int, "weight": float})


@singledispatch
@torch.no_grad()
def explain(
    network: FreEformer, inputs: Inputs, names: Sequence[Any], past_names: Sequence[Any] = ()
) -> AttentionReport:
    """The report for a network in evaluation mode, averaged over the windows of ``inputs``.

    ``names`` are those of the windows' variates, and ``past_names`` of the past covariates.
    """
    seen: list[dict[str, Tensor]] = []

    def record(block: Any, arguments: tuple[Any, ...]) -> None:
        attention, (_, qkv, about, *_) = block.attention, arguments
        each = [attention.softmax_weights(one[None])[0].mean(0) for one in qkv]
        softmax = torch.stack(each).mean(0)
        # All windows hold the same variates, and so the same learned term.
        learned = None if about.links is None else about.links.matrix()[0]
        if attention.learned is not None:
            ids = None if about.ids is None else about.ids[0]
            learned = attention.learned.matrix(len(softmax), ids=ids)
        if learned is None:
            seen.append({"softmax": softmax, "combined": softmax})
        else:
            combined = F.normalize(softmax + learned, p=1, dim=-1)
            seen.append({"softmax": softmax, "learned": learned, "combined": combined})

    blocks = [module for module in network.modules() if isinstance(module, Block)]
    hooks = [block.register_forward_pre_hook(record) for block in blocks]
    try:
        network.decompose(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    config = network.config
    branches = branch_names(config.basis, config.branches)
    places = [(branch, layer) for branch in branches for layer in range(config.n_layers)]
    matrices = {
        (*place, kind): pd.DataFrame(matrix.cpu().numpy(), names, names)
        for place, layer in zip(places, seen, strict=True)
        for kind, matrix in layer.items()
    }
    return AttentionReport(matrices, _leaders(network, inputs.variates, names, past_names))
