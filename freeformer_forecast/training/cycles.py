"""Find which calendar cycles the training data repeats."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas import offsets

from freeformer_forecast.nn.calendar import DAYS_PER_YEAR, Cycles
from freeformer_forecast.training.windows import Array, Table

# Noise scores 1 on average. A harmonic has to earn more than this.
EVIDENCE_NEEDED = 1.5
# A long run of weak harmonics would add up to evidence, and then be overfitted.
HIGH_HARMONIC, HIGH_EVIDENCE_NEEDED = 9, 2.0
MAX_COLUMNS = 32
MAX_ROWS = 100_000

_MONTHS = {
    offsets.MonthBegin: 1,
    offsets.MonthEnd: 1,
    offsets.BusinessMonthBegin: 1,
    offsets.BusinessMonthEnd: 1,
    offsets.QuarterBegin: 3,
    offsets.QuarterEnd: 3,
    offsets.BQuarterBegin: 3,
    offsets.BQuarterEnd: 3,
}
_DAYS = {offsets.Day: 1, offsets.Week: 7}


def clock_of(frequency: object) -> Cycles | None:
    """The clock on which a pandas frequency steps evenly, if there is one."""
    if not isinstance(frequency, offsets.BaseOffset):
        return None
    kind = type(frequency)
    if kind in _MONTHS:
        return Cycles("months", float(_MONTHS[kind] * frequency.n))
    if kind in _DAYS:
        return Cycles("days", float(_DAYS[kind] * frequency.n))
    if kind is offsets.BusinessDay:
        return Cycles("business_days", float(frequency.n))
    if isinstance(frequency, offsets.Tick):
        return Cycles("days", pd.Timedelta(frequency) / pd.Timedelta(days=1))
    return None


def _candidates(clock: Cycles) -> Iterator[tuple[float, int, int, int]]:
    """Each cycle's length in steps, its most harmonics, and the repeats and lag to judge it by."""
    week = {"days": 7, "business_days": 5}.get(clock.unit)
    if week is None:
        yield 12 / clock.step, 6, 2, 1
        return
    yield week / clock.step, 3, 3, 1
    if clock.step < 1:
        yield 1 / clock.step, 8, 3, 1
    else:
        # Daily rows show holidays, which take short waves. In their changes from one day to the
        # next, the week would drown the year.
        harmonics, lag = (26, week) if clock.step == 1 else (6, 1)
        yield DAYS_PER_YEAR * week / 7 / clock.step, harmonics, 2, lag


def _evidence(changes: Array, period: float, frequencies: Array) -> Array:
    """For each frequency and column, how far its mean over the repeats exceeds its scatter."""
    repeats = int(len(changes) / period)
    edges = np.round(np.arange(repeats + 1) * period).astype(int)
    steps = np.arange(edges[-1])
    scores = []
    for frequency in frequencies:
        wave = np.exp(-2j * np.pi * frequency * steps)[:, None]
        amplitudes = np.add.reduceat(changes[: edges[-1]] * wave, edges[:-1])
        signal, noise = np.abs(amplitudes.mean(0)) ** 2, amplitudes.var(0)
        scores.append((repeats - 1) * np.log1p(signal / (noise + 1e-9)))
    return np.array(scores)


def _changes(tables: Sequence[Table], lag: int) -> list[Array]:
    """Changes over ``lag`` steps at unit scale, for an even spread of series and columns."""
    result = []
    chosen = tables[:: -(-len(tables) // MAX_COLUMNS)]
    for table in chosen:
        stride = -(-table.target.shape[1] * len(chosen) // MAX_COLUMNS)
        values = pd.DataFrame(table.target[-MAX_ROWS:, ::stride].astype(float))
        changes = np.nan_to_num(values.diff(lag).to_numpy()[1:])
        size = np.abs(changes).mean(0)
        result.append(changes[:, size > 0] / size[size > 0])
    return result


def find_cycles(tables: Sequence[Table], clock: Cycles) -> Cycles | None:
    """The harmonics of the day, the week and the year that recur from one repeat to the next.

    Differencing removes trends, so a random walk shows no cycle and gets none to overfit.
    """
    found: list[float] = []
    for period, most_harmonics, repeats_needed, lag in _candidates(clock):
        harmonics = np.arange(1, min(most_harmonics, int(period / 2 + 1e-6)) + 1)
        frequencies = harmonics / period
        long_enough = [
            c for c in _changes(tables, lag) if c.size and len(c) >= repeats_needed * period
        ]
        if not (long_enough and len(frequencies)):
            continue
        scores = np.concatenate([_evidence(c, period, frequencies) for c in long_enough], 1)
        needed = np.where(harmonics < HIGH_HARMONIC, EVIDENCE_NEEDED, HIGH_EVIDENCE_NEEDED)
        gain = np.cumsum(scores.mean(1) - needed)
        if gain.max() > EVIDENCE_NEEDED:
            found += frequencies[: gain.argmax() + 1].tolist()
    return replace(clock, frequencies=tuple(found)) if found else None
