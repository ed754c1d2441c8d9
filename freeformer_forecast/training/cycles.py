"""Estimate each column's calendar profiles: means by phase, shrunk harmonic by harmonic."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.ndimage import uniform_filter1d

from freeformer_forecast.nn.calendar import Calendar
from freeformer_forecast.training.windows import Array, Windows
from freeformer_forecast.tuning import Tuning

FOLDS = 6
STRETCHES = 12
HUBER_STEPS = 4


def moving_mean(values: Array, windows: Windows, span: int) -> Array:
    """Centred, over the observed values of one series. Near its ends, the span moves inward."""
    firsts, limits = windows.firsts[windows.row_owners], windows.limits[windows.row_owners]
    low = np.maximum(np.minimum(np.arange(len(values)) - span // 2, limits - span), firsts)
    high = np.maximum(np.minimum(low + span, limits), low)
    sums, counts = (
        np.pad(part.cumsum(0), ((1, 0), (0, 0)))
        for part in (np.nan_to_num(values), ~np.isnan(values))
    )
    return (sums[high] - sums[low]) / (counts[high] - counts[low]).clip(1)


def _sums(values: Array, groups: Array, count: int) -> tuple[Array, Array]:
    """The sum and the number of each group's observed values, both (count, columns)."""
    rows = len(groups)
    members = sparse.csc_array((np.ones(rows), groups, np.arange(rows + 1)), (count, rows))
    return members @ np.nan_to_num(values), members @ ~np.isnan(values)


def _ratio(sums: Array, counts: Array) -> Array:
    return sums / counts.clip(1)


def column_quantiles(values: Array, levels: list[float]) -> Array:
    """(levels, columns) without NaN, which numpy's own does one column at a time."""
    ordered, counts = np.sort(values, 0), (~np.isnan(values)).sum(0)
    rows = np.round(np.multiply.outer(levels, (counts - 1).clip(0))).astype(int)
    return np.nan_to_num(np.take_along_axis(ordered, rows, 0))


def tamed(values: Array) -> Array:
    """Centred, with values far outside a column's bulk clipped."""
    low, middle, high = column_quantiles(values, [0.01, 0.5, 0.99])
    reach = np.where(high > low, high - low, np.inf)
    return np.clip(values, low - reach, high + reach) - middle


def _huber_means(values: Array, bins: Array, size: int) -> tuple[Array, Array]:
    """Each bin's robust mean, so that holidays and outages count little, and the clipped values."""
    clipped = values
    for _ in range(HUBER_STEPS):
        means = _ratio(*_sums(clipped, bins, size))
        misses = np.abs(clipped - means[bins])
        reach = 1.5 * np.nansum(misses, 0) / np.isfinite(misses).sum(0).clip(1)
        clipped = values.clip(means[bins] - reach, means[bins] + reach)
    return means, clipped


def _shares(spectra: Array, tuning: Tuning) -> tuple[Array, bool]:
    """How much to keep of each harmonic, and whether any stands out from noise.

    ``spectra`` is (stretches of time, harmonics from the first, columns).
    """
    count = len(spectra)
    noise = spectra.var(0, ddof=1) / count
    # Few stretches tell the noise poorly, so its neighbours count too: as white, or as a walk's.
    reach, redness = 2 * (STRETCHES // count) - 1, np.arange(1.0, len(noise) + 1)[:, None] ** 2
    smooth = [uniform_filter1d(noise * tilt, reach, 0) / tilt for tilt in (1, redness)]
    noise = np.maximum.reduce([noise, *smooth])
    ratios = np.minimum(np.abs(spectra.mean(0)) ** 2 / noise.clip(1e-300), 1e6)
    pooled = np.expm1(np.log1p(ratios).mean(1, keepdims=True))
    # The largest of many ratios is high by chance, less so with more stretches and columns.
    by_chance = (
        np.log1p((tuning.significance + 2 * np.log(len(pooled))) * (1 + 4 / count**2))
        / ratios.shape[1] ** 0.25
    )
    stands_out = np.log1p(pooled).max() > by_chance or np.log1p(pooled).mean() > 1
    # James-Stein shrinkage. A column's own evidence is noisy, so the others' counts too.
    shares = 1 - tuning.cycle_shrinkage / np.sqrt(ratios * pooled).clip(tuning.cycle_shrinkage)
    return np.pad(shares, ((1, 0), (0, 0))), bool(stands_out)


class Profiles(NamedTuple):
    values: Array
    """(bins, columns)."""
    by_row: Array
    """(rows, columns): the sum of the cycles."""
    cross_fitted: Array
    """(folds, bins, columns): each without the rows of one fold."""
    folds: Array
    """(rows,)."""
    evident: list[float]
    """The periods that stand out from noise."""

    def at(self, calendar: Calendar, position: Array) -> Array:
        """The sum of the cycles at other positions: (..., columns)."""
        bins = zip(
            np.cumsum([0, *calendar.sizes]), calendar.bins(torch.tensor(position)), strict=False
        )
        return sum((self.values[first + one.numpy()] for first, one in bins), np.zeros(1))


def fit_profiles(
    calendar: Calendar, windows: Windows, values: Array, tuning: Tuning, n_cycles: int | None = None
) -> Profiles:
    """From ``values`` (rows, columns). Each cycle takes what the shorter ones have left."""
    profiles = np.zeros((1 + FOLDS, sum(calendar.sizes), values.shape[1]))
    total, position, first = np.zeros(values.shape), windows.position, 0
    known = [] if position is None else position[~np.isnan(values).all(1) & ~np.isnan(position)]
    if not (len(known) and calendar.periods[:n_cycles]):
        return Profiles(profiles[0], total, profiles[1:], np.zeros(len(values), int), [])
    span = np.ptp(known) + 1
    times = np.nan_to_num((position - np.min(known)) / span).clip(0, 1 - 1e-9)
    values, folds = tamed(values), (times * FOLDS).astype(int)
    evident: list[float] = []
    all_bins = map(torch.Tensor.numpy, calendar.bins(torch.tensor(position)))
    for period, size, bins in zip(
        calendar.periods[:n_cycles], calendar.sizes, all_bins, strict=False
    ):
        if (count := min(STRETCHES, int(span / period + 0.1))) > 1:
            swings = values - total - moving_mean(values - total, windows, round(period))
            means, clipped = _huber_means(swings, bins, size)

            sums, counts = _sums(swings, (times * count).astype(int) * size + bins, count * size)
            by_stretch = np.where(counts, _ratio(sums, counts), np.tile(means, (count, 1)))
            spectra = np.fft.rfft(by_stretch.reshape(count, size, -1), axis=1)
            shares, stands_out = _shares(spectra[:, 1:], tuning)
            evident += [period] * stands_out

            by_fold = (
                x.reshape(FOLDS, size, -1)
                for x in _sums(clipped, folds * size + bins, FOLDS * size)
            )
            means = _ratio(*(x.sum(0) - np.pad(x, ((1, 0), (0, 0), (0, 0))) for x in by_fold))
            profiles[:, first : first + size] = np.fft.irfft(
                np.fft.rfft(means, axis=1) * shares, size, 1
            )
            total += profiles[0, first + bins]
        first += size
    return Profiles(profiles[0], total, profiles[1:], folds, evident)
