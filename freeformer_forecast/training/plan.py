"""Make every decision of a fit, from the data and the user's arguments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np

from freeformer_forecast.clock import Clock
from freeformer_forecast.config import NetworkConfig, TrainingConfig
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.calendar import Calendar, Cycles
from freeformer_forecast.training.cycles import fit_profiles, tamed
from freeformer_forecast.training.leaders import window_width
from freeformer_forecast.training.periods import MAX_COLUMNS, find_periods
from freeformer_forecast.training.windows import Array, Shape, Table, Windows, fixed_sample
from freeformer_forecast.tuning import Tuning

PAPER_PATIENCE = 8

Key = Array | tuple[Array, Array]


def resolve_network(
    tables: Sequence[Table],
    config: NetworkConfig,
    clock: Clock | None,
    *,
    shift: int = 0,
    calendar: bool = True,
    tuning: Tuning | None = None,
) -> dict[str, Any]:
    """`FreEformer`'s arguments for this data. The tables' positions are on ``clock``."""
    tuning, first = tuning or Tuning(), tables[0]
    rows = max(len(table.target) for table in tables)
    longest = min(config.input_chunk_length or tuning.max_auto_lookback, rows)
    periods = find_periods(tables, clock, longest, tuning)
    lookback = config.input_chunk_length
    if lookback is None and len(periods) > 1 and 2 * periods[1] > longest:
        periods = periods[:1]
    if lookback is None and config.additions:
        repeats = tuning.long_repeats if len(periods) > 1 else tuning.repeats
        wanted = max(repeats * max(periods, default=1), tuning.spans[-1] + tuning.spans[-2])
        lookback = min(wanted, tuning.max_auto_lookback, max(rows, tuning.spans[-2]))
    lookback = lookback or max(1, min(tuning.spans[-1], (rows - shift - config.horizon) // 2))
    counts = {
        f"n_{kind}": 0 if (values := getattr(first, kind)) is None else values.shape[-1]
        for kind in ("past_covariates", "future_covariates", "static_covariates")
    }
    form = {field.name: getattr(config, field.name) for field in fields(config)}
    return form | {
        "n_variates": first.target.shape[1],
        "input_chunk_length": lookback,
        "output_chunk_length": config.horizon,
        "output_chunk_shift": shift,
        **counts,
        "periods": periods,
        "cycles": _find_cycles(tables, clock, periods, tuning) if calendar and clock else None,
        "tuning": tuning,
    }


def _find_cycles(
    tables: Sequence[Table], clock: Clock, periods: tuple[int, ...], tuning: Tuning
) -> Cycles | None:
    """Those of the clock's periods and the data's own whose profile stands out from noise."""
    lengths = list(clock.periods.values())
    if periods and all(abs(periods[0] / other - 1) > 0.01 for other in lengths):
        lengths = [length for length in lengths if length % periods[0] == 0]
    lengths += [own for own in periods if all(abs(own / other - 1) > 0.01 for other in lengths)]
    chosen = [tables[number] for number in fixed_sample(len(tables), 8 * MAX_COLUMNS)]
    columns = fixed_sample(tables[0].target.shape[1], MAX_COLUMNS)
    sample = [
        replace(one, target=one.target[:, columns], origins=None, weight=None) for one in chosen
    ]
    windows, calendar = Windows(sample, Shape(1, 0, 1)), Calendar(tuple(1 / np.sort(lengths)))
    views = [windows.visible() / windows.units[windows.row_owners]]
    if (known := windows.future_covariates) is not None and known.shape[1] <= tuning.max_covariates:
        # A covariate's effect can hide a cycle, so look again without its linear part.
        terms, values = (np.nan_to_num(tamed(x.astype(float))) for x in (known, views[0]))
        slopes = np.linalg.lstsq(np.diff(terms, axis=0), np.diff(values, axis=0))[0]
        views.append(views[0] - terms @ slopes)
    evident = {
        one for view in views for one in fit_profiles(calendar, windows, view, tuning).evident
    }
    found = [float(1 / period) for period in sorted(evident)]
    return Cycles(clock.unit, clock.step, tuple(found)) if found else None


@lru_cache(1)
def _order(seed: int, number: int, count: int) -> Array:
    """Of one pass over the windows. On large data, every epoch takes a part of the first."""
    return np.random.default_rng([seed, number]).permutation(count)


@dataclass(frozen=True)
class Plan:
    """One stage of gradient descent."""

    training: Windows
    held_out: Windows | None
    """A fixed sample of the windows that select the weights and calibrate the intervals."""
    everything: Windows | None
    """If ``held_out`` was taken from the training data, all of that data, to end on."""
    batch_size: int
    steps_per_epoch: int
    epochs: int
    patience: int | None
    """Epochs without a gain that end the stage. None runs them all."""
    covariate_epochs: int
    is_paper: bool
    seed: int
    groups: Array | None = None
    """The sets of variates that a training window may hold, if not all of them."""
    margin: float = 0.0
    """The share of the starting weights' held-out loss that others must remove to replace them."""

    def batches(self, epoch: int) -> Iterator[Key]:
        """An epoch takes up where the last stopped, so no window is drawn twice early."""
        count, needed = len(self.training), self.steps_per_epoch * self.batch_size
        first, skip = divmod(epoch * needed, count)
        passes = range(first, first + (skip + needed - 1) // count + 1)
        orders = [_order(self.seed, one, count) for one in passes]
        rng = np.random.default_rng([self.seed, epoch, 1])
        for batch in np.concatenate(orders)[skip : skip + needed].reshape(-1, self.batch_size):
            yield batch if self.groups is None else (batch, rng.choice(self.groups, len(batch)))


def _hold_out(windows: Windows, share: float) -> tuple[Windows, Windows] | None:
    """The windows before and among each series' newest rows, which share no target value."""
    rows, shape = windows.ends - windows.firsts, windows.shape
    held = np.minimum(np.maximum(share * rows, shape.shift + shape.horizon), rows / 3).astype(int)
    if len(rows) >= 8:
        # A short series would have little left to teach, so only every fourth is held out.
        held *= (held >= shape.shift + shape.horizon) & (rows > 3 * shape.horizon) | (
            np.arange(len(rows)) % 4 == 0
        )
    # Rows that an earlier fit has not seen are the ones to judge by, if there are enough.
    unseen = rows - np.array([table.seen for table in windows.tables])
    limits = windows.ends - np.where(unseen >= 2 * shape.horizon, np.minimum(held, unseen), held)
    is_held = windows.origins + shape.shift >= limits[windows.owners]
    parts = windows.subset(~is_held, limits).with_targets(), windows.subset(is_held)
    return parts if all(map(len, parts)) else None


def resolve_fit(
    network: FreEformer,
    windows: Windows,
    validation: Windows | None,
    config: TrainingConfig,
    seed: int,
) -> Plan:
    """Each argument that the user gave replaces its own decision, and no other."""
    tuning, n_variates, training, everything = network.tuning, windows.n_variates, windows, None
    if validation is None and (parts := _hold_out(windows, tuning.hold_out_share)):
        (training, validation), everything = parts, windows
    if validation is not None:
        count = max(tuning.held_out_tokens // n_variates, 8)
        count = min(count, tuning.held_out_tokens // 3) if len(windows.tables) == 1 else count
        validation = validation.subset(fixed_sample(len(validation), count))

    share = tuning.shift_share * (network.config.additions and network.config.dropout > 0)
    training, everything = training.with_shifts(share), everything and everything.with_shifts(share)

    width = window_width(network)
    tokens = len(training) * n_variates
    batch_size = config.batch_size or max(1, min(tuning.batch_tokens, tokens // 8 + 1) // width)
    factor = tuning.thorough_factor if config.effort == "thorough" else 1
    steps = round(tuning.epoch_scale * tokens**0.25)
    epochs = 0 if config.effort == "quick" else tuning.epochs * factor
    patience: int | None = round(tuning.patience * factor**0.5)
    is_pretrained = network.config.pretrained and network.config.additions
    if config.n_epochs is not None:
        steps, epochs, patience = -(-len(windows) // batch_size), config.n_epochs, None
    elif not is_pretrained:
        epochs = max(2 * epochs, 1)
    elif validation is None:
        # With nothing to judge by, the starting weights are the safest.
        epochs = 0
    margin = tuning.update_gain * float((~windows.unseen()).mean())
    if validation is not None:
        margin = max(margin, tuning.chance_gain / validation.evidence() ** 0.5)
    is_paper = config.recipe == "paper"
    return Plan(
        training,
        validation,
        everything,
        batch_size,
        max(1, steps),
        epochs,
        PAPER_PATIENCE if is_paper else patience,
        2 if config.effort == "quick" else 3 * tuning.epochs,
        is_paper,
        seed,
        margin=0 if patience is None else margin,
    )
