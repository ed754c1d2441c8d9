"""What a fit found and chose."""

from dataclasses import dataclass, fields
from typing import Any

from freeformer_forecast.clock import Clock
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.leaders import Leaders
from freeformer_forecast.training.descent import Selection
from freeformer_forecast.training.held_out import HeldOut


@dataclass(frozen=True, repr=False)
class Summary:
    """What the last `fit` found and chose. Its fields are plain values, and it prints as a table.

    Attributes
    ----------
    lookback, horizon
        In steps.
    periods
        The lengths in steps of the repeats that the decoder weighs.
    cycles
        The calendar cycles that were learned, by name, with their lengths in steps.
    covariates_used, covariates_ignored
        Names, or numbers if the data had none. A past covariate is used if it leads a variate.
    effect
        "additive" or "proportional", if future covariates are used.
    leaders
        How many pairs of a variate and one that leads it were found.
    steps, refit_steps
        Gradient steps in the search, and then on all rows.
    stopping
        Why the search ended, and which weights it kept.
    held_out_error, seasonal_naive_error
        Mean absolute errors on rows that were not trained on, in each series' own deviation.
    """

    lookback: int
    horizon: int
    periods: list[int]
    cycles: dict[str, float]
    covariates_used: list[str | int]
    covariates_ignored: list[str | int]
    effect: str | None
    leaders: int
    steps: int
    refit_steps: int
    stopping: str
    held_out_error: float | None
    seasonal_naive_error: float | None

    def __repr__(self) -> str:
        def shown(value: object) -> str:
            if isinstance(value, dict):
                value = [f"{name} ({length:.4g} steps)" for name, length in value.items()]
            if isinstance(value, list):
                more = f" and {len(value) - 8} more" if len(value) > 8 else ""
                return ", ".join(map(str, value[:8])) + more or "none"
            return (
                f"{value:.3g}"
                if isinstance(value, float)
                else str("none" if value is None else value)
            )

        labels = {field.name: field.name.replace("_", " ") for field in fields(self)}
        return "\n".join(
            f"{label:<21} {shown(getattr(self, name))}" for name, label in labels.items()
        )


def cycle_name(period: float, clock: Clock | None) -> str:
    """The clock's word for a period in steps, if it has one."""
    names = (
        name for name, n in (clock.periods if clock else {}).items() if abs(period / n - 1) < 0.01
    )
    return next(names, f"{period:.4g}-step cycle")


def summarise(
    network: FreEformer,
    selection: Selection,
    held_out: HeldOut | None,
    refit_steps: int,
    clock: Clock | None,
    names: list[str] | None,
) -> Summary:
    """``names`` are those of the past covariates and then the future ones."""
    table, model = network.columns, network.exogenous.covariates
    n_past, n_future, _ = network.n_covariates
    leaders = (
        table["leaders"]
        if isinstance(network.leaders, Leaders)
        else table["dispersion"][:, :0].long()
    )
    used = set((leaders[(leaders > 0) & (leaders <= n_past)] - 1).tolist())
    effect = None
    if n_future and (weighted := table["effects"][:, :-1].any(0)).any():
        is_used = weighted[: model.n_linear].view(2, -1).any(0) | weighted[model.n_linear :].any()
        used |= set(
            (n_past + model.used[is_used & (model.standardise.inverse_deviation > 0)]).tolist()
        )
        effect = "proportional" if table["is_proportional"].any() else "additive"
    labels: list[tuple[int, Any]] = list(enumerate(names or range(n_past + n_future)))
    errors: list[float | None] = [None, None]
    if held_out is not None:
        forecasts = held_out.point, held_out.naive
        errors = [
            float(((held_out.target - one) / held_out.unit).abs().nanmean()) for one in forecasts
        ]
    profiles = table["profiles"].split(network.calendar.sizes or [0], 1)
    ended = "the held-out loss stopped falling" if selection.has_stalled else "it ran its course"
    kept = f"step {selection.best_steps}" if selection.losses else "the last step"
    return Summary(
        network.lookback,
        network.horizon,
        [period for period in network.periods if period > 1],
        {
            cycle_name(period, clock): period
            for period, profile in zip(network.calendar.periods, profiles, strict=False)
            if profile.any()
        },
        [label for number, label in labels if number in used],
        [label for number, label in labels if number not in used],
        effect,
        int((leaders > n_past).sum()),
        selection.steps,
        refit_steps,
        f"{ended}; kept the weights of {kept}" if selection.steps else "kept the starting weights",
        *errors,
    )
