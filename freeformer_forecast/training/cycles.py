"""Estimate each column's calendar profiles: means by phase, shrunk harmonic by harmonic."""

import numpy as np
import torch
from scipy import sparse
from scipy.ndimage import uniform_filter1d

from freeformer_forecast.nn.calendar import Calendar
from freeformer_forecast.training.windows import Array, Windows
from freeformer_forecast.tuning import Tuning

FOLDS = 6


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


def group_means(values: Array, groups: Array, count: int) -> Array:
    """(count, columns), and NaN for a group with no value."""
    members = sparse.csc_array(
        (np.ones(len(groups)), groups, np.arange(len(groups) + 1)), (count, len(groups))
    )
    counts = members @ ~np.isnan(values)
    return members @ np.nan_to_num(values) / np.where(counts > 0, counts, np.nan)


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


def _profile(swings: Array, bins: Array, folds: Array, size: int, tuning: Tuning) -> Array:
    """(bins, columns). The folds are stretches of time, and their disagreement is the noise."""
    means = np.nan_to_num(group_means(swings, bins, size))
    # One step of Huber's estimator, so that holidays and outages count little.
    misses = swings - means[bins]
    reach = 2 * column_quantiles(np.abs(misses), [0.75])[0]
    count = folds.max() + 1
    by_fold = group_means(misses.clip(-reach, reach), folds * size + bins, count * size)
    spectra = np.fft.rfft(means + np.nan_to_num(by_fold).reshape(count, size, -1), axis=1)[:, 1:]
    mean, noise = spectra.mean(0), spectra.var(0, ddof=1) / count
    noise = np.maximum(noise, uniform_filter1d(noise, 2 * FOLDS // count + 1, 0))
    ratios = np.minimum(np.abs(mean) ** 2 / noise.clip(1e-300), 1e6)
    pooled = np.expm1(np.log1p(ratios).mean(1, keepdims=True))
    if pooled.max() < tuning.significance * np.log(2 * len(pooled)) * FOLDS / count / 2 and (
        np.log1p(pooled).mean() < 1
    ):
        return np.zeros_like(means)
    # James-Stein shrinkage. A column's own evidence is noisy, so the others' counts too.
    shares = 1 - tuning.cycle_shrinkage / np.sqrt(ratios * pooled).clip(tuning.cycle_shrinkage)
    return np.fft.irfft(np.pad(mean * shares, ((1, 0), (0, 0))), size, axis=0)


def fit_profiles(
    calendar: Calendar, windows: Windows, values: Array, tuning: Tuning
) -> tuple[Array, Array]:
    """The profiles (bins, columns) of ``values`` (rows, columns), and their sum on each row."""
    profiles, total = np.zeros((sum(calendar.sizes), values.shape[1])), np.zeros(values.shape)
    if windows.position is None or not calendar.periods:
        return profiles, total
    values, position = tamed(values), windows.position
    known = position[~np.isnan(values).all(1) & ~np.isnan(position)]
    all_bins, first = calendar.bins(torch.from_numpy(position)).numpy().T, 0
    for period, size, bins in zip(calendar.periods, calendar.sizes, all_bins, strict=True):
        span = np.ptp(known) + 1 if len(known) else 0
        if (count := min(FOLDS, int(span / period + 0.1))) > 1:
            folds = np.nan_to_num((position - known.min()) / span * count).clip(0, count - 1)
            swings = values - total - moving_mean(values - total, windows, size)
            profile = _profile(swings, bins - first, folds.astype(int), size, tuning)
            profiles[first : first + size] = profile
            total += profiles[bins]
        first += size
    return profiles, total
