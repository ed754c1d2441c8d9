"""Find the periods of the data: the clock's, unless the values repeat at another."""

from collections.abc import Sequence

import numpy as np
from scipy import signal

from freeformer_forecast.clock import Clock
from freeformer_forecast.training.windows import Array, Table, fixed_sample
from freeformer_forecast.tuning import Tuning

MAX_COLUMNS = 32
MAX_ROWS = 20_000


def _dips(values: Array, max_lag: int) -> Array:
    """For each lag, the share by which the variogram lies below its height at shorter ones."""
    seen = ~np.isnan(values)
    values = np.clip(values, *np.quantile(values[seen], [0.01, 0.99])) - values[seen].mean()
    values[seen] = signal.detrend(values[seen])
    values, mask = np.nan_to_num(values), seen.astype(float)

    def by_lag(first: Array, second: Array) -> Array:
        return signal.correlate(first, second, method="fft")[len(first) - 1 :]

    squares = by_lag(values**2, mask) + by_lag(mask, values**2) - 2 * by_lag(values, values)
    # A period has to occur four times.
    variogram = (squares / by_lag(mask, mask).clip(1))[: min(max_lag + 2, seen.sum() // 4 + 2)]
    heights = np.maximum.accumulate(variogram)
    dips = (heights - variogram)[:-1] / heights[:-1].clip(1e-6 * values.var() + 1e-300)
    return np.pad(dips, (0, max_lag + 2 - len(dips)))


def find_periods(
    tables: Sequence[Table], clock: Clock | None, longest: int, tuning: Tuning
) -> tuple[int, ...]:
    """Up to two whole periods of at most ``longest`` steps, the shorter first."""
    known: list[int] = []
    for length in clock.periods.values() if clock else ():
        # A long period is a multiple of the short one, as 52 weeks are.
        period = known[0] * round(length / known[0]) if known else round(length)
        known += [period] if period <= longest else []
    width = tables[0].target.shape[1]
    columns = (
        tables[number // width].target[-MAX_ROWS:, number % width].astype(np.float64)
        for number in fixed_sample(len(tables) * width, MAX_COLUMNS)
    )
    seen = ((values, values[np.isfinite(values)]) for values in columns)
    each = [_dips(values, longest) for values, some in seen if len(some) >= 8 and np.ptp(some)]
    dips = np.mean(each or [np.zeros(longest + 2)], 0)
    # Every multiple of a period dips about as far as the period itself.
    by_chance = (
        2
        / max(1, sum(np.isfinite(table.target[-MAX_ROWS:]).sum() for table in tables[:MAX_COLUMNS]))
        ** 0.5
    )
    least = max(tuning.period_evidence + by_chance, 0.8 * dips.max())
    short = next(iter(signal.find_peaks(dips, least)[0].tolist()), None)
    if (
        short is None
        or (known and short % known[0] == 0)
        or any(
            # A smooth cycle's dip is wide, and its lowest point may be off.
            dips[period] > least and period < max(known[0] + 1, 1.5 * short)
            for period in known
        )
    ):
        return tuple(known[:2])
    multiples = list(range(2 * short, min(7 * short, longest // 2) + 1, short))
    long = max([short, *multiples], key=dips.__getitem__)
    return (short, long) if long > short else (short,)
