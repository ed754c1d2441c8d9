"""The data's spectrum, with its main periods marked."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from scipy import signal

from freeformer_forecast.diagnostics.labels import plain_legend

MOST_CURVES = 8
LONGEST_SEGMENT = 4_096
MIN_ROWS = 8
# A peak counts if its power is this many times that of its surroundings.
PROMINENCE = 3.0


def plot_spectrum(series: Any, n_periods: int = 3) -> Figure:
    """Plot each column's power against the period, and mark the strongest periods of their mean.

    Parameters
    ----------
    series
        A Darts series, a pandas frame or series, or an array (time, variates). NaN is bridged.
    n_periods
        The most periods to mark.
    """
    frame = series.to_dataframe() if hasattr(series, "to_dataframe") else pd.DataFrame(series)
    frame = frame.astype(np.float64).interpolate(limit_direction="both")
    frame = frame.loc[:, frame.std() > 0]
    if frame.shape[1] == 0 or len(frame) < MIN_ROWS:
        raise ValueError(f"A spectrum needs at least {MIN_ROWS} rows and a column that varies.")
    scores = ((frame - frame.mean()) / frame.std()).to_numpy()
    segment = max(min(len(frame) // 2, LONGEST_SEGMENT), MIN_ROWS)
    # Padding places a peak between the segment's own frequencies.
    frequencies, power = signal.welch(
        scores, nperseg=segment, nfft=4 * segment, detrend="linear", axis=0
    )
    resolved = frequencies >= 2 / segment
    periods, power = 1 / frequencies[resolved], power[resolved].clip(min=1e-12)
    mean = power.mean(1)

    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    has_curves = 1 < frame.shape[1] <= MOST_CURVES
    curves = axes.loglog(periods, power, linewidth=0.5, alpha=0.6) if has_curves else []
    curves += axes.loglog(periods, mean, color="black", linewidth=1)
    peaks, _ = signal.find_peaks(np.log(mean), prominence=np.log(PROMINENCE), distance=16)
    # Against the power nearby, so that a slow drift does not outrank every cycle.
    nearby = pd.Series(mean).rolling(65, center=True, min_periods=1).median().to_numpy()
    peaks = peaks[mean[peaks] > 2 * PROMINENCE * nearby[peaks]]
    for peak in peaks[np.argsort(nearby[peaks] - mean[peaks])[:n_periods]]:
        axes.plot(periods[peak], mean[peak], "v", color="tab:red")
        place = periods[peak], mean[peak]
        axes.annotate(
            f"{periods[peak]:.3g}", place, (0, 8), textcoords="offset points", ha="center"
        )
    axes.set(xlabel="period, in steps", ylabel="power of the standardised values")
    axes.set_ylim(
        max(power.min() if has_curves else mean.min(), mean.max() * 1e-7), 10 * power.max()
    )
    overall = str(frame.columns[0]) if frame.shape[1] == 1 else "mean"
    names = [*frame.columns[: len(curves) - 1], overall]
    plain_legend(axes, curves, names, loc="upper left", ncols=2)
    return figure
