"""A forecast's parts, and their plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib import dates
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from freeformer_forecast.diagnostics.labels import PLAIN, plain_legend, shortened

MOST_VARIATES = 4
MOST_PARTS = 8
LEAST_HISTORY = 36


@dataclass(frozen=True)
class ForecastReport:
    """A point forecast as a sum of named parts, in the data's units.

    The parts say how the model came to its forecast, and need not be causes.

    Attributes
    ----------
    parts
        A row for each step, and columns (variate, part), so ``parts["load"]`` is one variate's.

        - "level": the level and its trend, with every covariate at its usual value. That is its
          median over the look-back.
        - Each cycle, such as "day", "week" or "12-step cycle".
        - Each future covariate: what it adds by not being usual.
        - Each past covariate, and "other variates": the moves that they announce as leaders.
          Past the trained horizon, the moves of earlier passes have joined the level.
        - "rest": what has no single source, the bounds, and with
          ``point="mean"`` the step from the median to the mean.

        A covariate with another part's name, such as "week", becomes "week (covariate)".
    history
        The rows before the forecast.
    """

    parts: pd.DataFrame
    history: pd.DataFrame

    @property
    def forecast(self) -> pd.DataFrame:
        """The sum of the parts, with a column for each variate."""
        shape = len(self.parts), self.history.shape[1], -1
        totals = self.parts.to_numpy().reshape(shape).sum(-1)
        return pd.DataFrame(totals, self.parts.index, self.history.columns)

    def plot(self, variates: Sequence[Any] | str | None = None) -> Figure:
        """A row for each variate: its history, forecast and level, and then the other parts.

        Parameters
        ----------
        variates
            A name, or a list of names. By default, the first four.
        """
        names = list(self.history.columns)
        chosen = names[:MOST_VARIATES] if variates is None else variates
        chosen = [chosen] if any(chosen is one or chosen == one for one in names) else chosen
        if not pd.api.types.is_list_like(chosen) or not set() < set(chosen) <= set(names):
            raise ValueError(
                f"`variates` must name some of {shortened(names, 200)}, got {variates!r}."
            )
        figure, rows = plt.subplots(
            len(chosen), 2, figsize=(13, 3.3 * len(chosen)), squeeze=False, layout="constrained"
        )
        history = self.history[-max(3 * len(self.parts), LEAST_HISTORY) :]
        count = self.parts.shape[1] // len(names)
        for (whole, split), name in zip(rows, chosen, strict=True):
            place = names.index(name)
            parts = self.parts.iloc[:, place * count : (place + 1) * count].droplevel(0, axis=1)
            curves = [
                _curve(whole, history.iloc[:, place], color="grey", linewidth=1),
                _curve(whole, parts.sum(axis=1, skipna=False), color="black"),
                _curve(whole, parts["level"], color="black", linestyle=":"),
            ]
            _finish(whole, name, curves, ["history", "forecast", "level"])
            shown = _largest(parts.drop(columns="level"))
            split.axhline(0, color="black", linestyle=":")
            curves = [_curve(split, part) for _, part in shown.items()]
            _finish(split, "added to the level", curves, list(shown))
        return figure


def _largest(parts: pd.DataFrame) -> pd.DataFrame:
    """Without the parts that are zero, and with the smallest of too many added to the rest."""
    sizes = parts.drop(columns="rest").abs().max()
    kept = parts.columns.isin(sizes[sizes > 1e-6 * sizes.max()].nlargest(MOST_PARTS).index)
    return parts.loc[:, kept].assign(rest=parts.loc[:, ~kept].sum(axis=1))


def _curve(axes: Axes, values: pd.Series, **style: Any) -> Any:
    index = values.index
    times = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    marker = "." if len(values) < LEAST_HISTORY else ""
    (curve,) = axes.plot(times, values.to_numpy(float), marker=marker, **style)
    if isinstance(times, pd.DatetimeIndex):
        locator = dates.AutoDateLocator(times.tz, minticks=3, maxticks=8)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, times.tz))
    return curve


def _finish(axes: Axes, title: Any, curves: list[Any], names: list[Any]) -> None:
    axes.set_title(shortened(title, 60), **PLAIN)
    plain_legend(axes, curves, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
