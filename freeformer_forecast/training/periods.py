"""Find the periods of the data: the clock's, unless the values repeat at another."""

from collections.abc import Sequence

import numpy as np
from scipy import signal

from freeformer_forecast.clock import Clock
from freeformer_forecast.training.windows import Array, Table, fixed_sample
from freeformer_forecast.tuning import Tuning

MAX_COLUMNS = 32
MAX_ROWS = 20_000


def _dips(tables: Sequence[Table], max_lag: int) -> Array:
    """For each lag, the share by which the mean variogram lies below its height at shorter ones."""
    sums, counts, width = np.zeros(max_lag + 2), np.zeros(max_lag + 2), tables[0].target.shape[1]
    for number in fixed_sample(len(tables) * width, MAX_COLUMNS):
        values = tables[number // width].target[-MAX_ROWS:, number % width].astype(np.float64)
        seen = ~np.isnan(values)
        if seen.sum() < 8 or not np.ptp(values[seen]):
            continue
        values = np.clip(values, *np.quantile(values[seen], [0.01, 0.99])) - values[seen].mean()
        values[seen] = signal.detrend(values[seen])
        values, mask = np.nan_to_num(values), seen.astype(float)

        def sums_by_lag(first: Array, second: Array) -> Array:
            return signal.correlate(first, second, method="fft")[len(first) - 1 :]

        squares = sums_by_lag(values**2, mask) + sums_by_lag(mask, values**2)
        variogram = (squares - 2 * sums_by_lag(values, values)) / sums_by_lag(mask, mask).clip(1)
        # A period has to occur four times.
        variogram = variogram[: min(max_lag + 2, seen.sum() // 4 + 2)]
        sums[: len(variogram)] += variogram / (values.var() or 1)
        counts[: len(variogram)] += 1
    mean = (sums / counts.clip(1))[counts >= max(1, counts[0] / 2)]
    dips = 1 - mean / np.maximum.accumulate(mean).clip(1e-9)
    dips[:1] = dips[-1:] = 0
    return np.pad(dips, (0, max_lag + 2 - len(dips)))


def find_periods(
    tables: Sequence[Table], clock: Clock | None, longest: int, tuning: Tuning
) -> tuple[int, ...]:
    """Up to two whole periods of at most ``longest`` steps, the shorter first."""
    known: list[int] = []
    for length in clock.periods.values() if clock else ():
        # A long period is a multiple of the short one, as 52 weeks are.
        base = known[0] if known else 1
        known.append(base * round(length / base))
    known = [period for period in known if period <= longest][:2]
    dips = _dips(tables, longest)
    peaks = [
        lag for lag in signal.find_peaks(dips)[0].tolist() if dips[lag] > tuning.period_evidence
    ]
    # Every multiple of a period dips about as far as the period itself.
    strong = [lag for lag in peaks if dips[lag] > 0.8 * dips.max()]
    if not strong or any(dips[period] > 0.7 * dips.max() for period in known):
        return tuple(known)
    multiples = np.arange(2, 8) * strong[0]
    multiples = multiples[multiples <= longest]
    is_better = dips[multiples] > dips[strong[0]]
    return (
        strong[0],
        *multiples[is_better & (dips[multiples] == dips[multiples].max(initial=0))][:1].tolist(),
    )
