"""Calibrate intervals, means and paths on held-out forecasts."""

import numpy as np
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.copula import normal_scores, thinned, update_loadings
from freeformer_forecast.training.cycles import tamed
from freeformer_forecast.training.held_out import HeldOut
from freeformer_forecast.training.windows import Array, Windows, fixed_sample

# The quantiles at this place from each end bound the interval that sets the width: 80%.
RANK = 1
# A finer correction needs this many times the evidence of the width as a whole.
DETAIL = 10


def _needed(ratios: Tensor, level: float) -> float:
    """The factor that leaves ``level`` of the ratios above it. Those of a constant do not count."""
    finite = thinned(ratios[ratios.isfinite()]).numpy()
    return float(np.quantile(finite, 1 - level).clip(0.1, 10)) if len(finite) else 1.0


def _widening(sides: list[Tensor], network: FreEformer, detail: float) -> Tensor:
    """For each step, the log of a factor on the spread, from the errors over each side's reach."""
    level, shares = network.tuning.levels[RANK], network.shares.cpu().float()

    def needed(steps: Tensor) -> float:
        # A spell that was high or low throughout shows how far off one can be, not on which side.
        return float(np.log(np.mean([_needed(side[..., steps], level) for side in sides])))

    pooled = needed(shares.any(0))
    logs = (
        pooled + detail * shares.new_tensor([needed(one > 0) - pooled for one in shares]) @ shares
    )
    # A calm spell proves less than a wild one, so a learned spread narrows only half-way.
    return logs.where(logs > 0, logs / (1 + network.config.additions))


def _tails(errors: Tensor, offsets: Tensor, levels: tuple[float, ...], detail: float) -> Tensor:
    """A map on the offsets that gives the data's own shape around the 80% interval."""
    last, mapping = len(levels) - 1, torch.eye(len(levels), dtype=torch.float32)

    def width(rank: int) -> float:
        places = rank, last - rank
        return float(np.mean([_needed(errors / offsets[..., at], levels[rank]) for at in places]))

    for rank in set(range(last // 2)) - {RANK}:
        factor = (width(rank) / width(RANK)) ** detail
        for at, anchor in ((rank, RANK), (last - rank, last - RANK)):
            ratio = float((offsets[..., at] / offsets[..., anchor]).nanmedian().nan_to_num(0))
            if (factor > 1) == (rank > RANK):
                # Toward the 80% quantile, by a share of the gap, so that it cannot cross it.
                share = min((factor - 1) * ratio / (1 - ratio), 0.7)
                mapping[at, at], mapping[anchor, at] = 1 - share, share
            else:
                mapping[at, at] = factor
    return mapping


def _mean_gain(held_out: HeldOut, reach: Tensor) -> float:
    """A ridge regression of the errors on the mean's offset from the median, shrunk toward 1."""
    offsets = (held_out.mean - held_out.median) / reach
    misses = ((held_out.target - held_out.mean) / reach).clamp(-10, 10)
    is_known = misses.isfinite()
    offsets, misses = offsets[is_known], misses[is_known]
    # Overlapping windows repeat each value once for each step.
    penalty = 4 * reach.shape[-1] * misses.square().mean()
    return float((1 + offsets @ misses / (offsets @ offsets + penalty)).nan_to_num(1).clamp(0, 2))


def _dispersion(held_out: HeldOut) -> Tensor:
    """By the method of moments, with each count weighted as a negative binomial's would be."""
    mean, target = held_out.mean.clamp(min=1e-3).double(), held_out.target
    weights = (1 + mean).pow(-2).where(~(target - mean).isnan(), 0)
    excess = (((target - mean).square() - mean) * weights).nansum((0, 2))
    return (excess / (mean.square() * weights).nansum((0, 2)).clamp(min=1e-9)).clamp(min=0)[:, None]


def _growth(rest: Array, windows: Windows, network: FreEformer) -> Tensor:
    """From the variogram of what the calendar leaves, at doubling multiples of the horizon."""
    prior, period = network.calibration.growth.cpu(), network.periods[0]
    columns = fixed_sample(windows.n_variates, 64)
    values = tamed(rest[:, columns] / windows.units[windows.row_owners][:, columns])
    rows = np.median(windows.limits - windows.firsts)
    logs: list[float] = []
    while (lag := network.horizon * 2 ** len(logs)) <= rows / 6 and len(logs) < len(prior):
        # A whole number of periods, so that no season shows.
        whole = -(-lag // period) * period
        same = windows.row_owners[whole:] == windows.row_owners[:-whole]
        sizes = np.abs(values[whole:] - values[:-whole])[same]
        logs.append(np.log(np.nansum(sizes) / max(1, np.isfinite(sizes).sum()) + 1e-12))
    if len(logs) < 2:
        return prior
    slopes = np.diff(logs).clip(0, np.log(2))
    slopes = np.pad(
        slopes,
        (0, len(prior) - len(logs)),
        constant_values=slopes[-2:].mean().clip(max=np.log(2) / 2),
    )
    return torch.from_numpy(np.append(0, slopes.cumsum()))


@torch.no_grad()
def calibrate(
    network: FreEformer, held_out: HeldOut, windows: Windows, rest: Array, training: Windows
) -> None:
    """Move the calibration toward what ``held_out`` shows, in proportion to the evidence."""
    calibration, table, tuning = network.calibration, network.columns, network.tuning
    evidence, prior = windows.evidence(), tuning.prior_evidence
    earlier = min(float(calibration.evidence), DETAIL * prior)
    calibration.evidence.add_(evidence)

    def share(prior: float) -> float:
        return evidence / (evidence + earlier + prior)

    errors, offsets = held_out.target - held_out.median, held_out.offsets
    below, above = (errors / offsets[..., rank] for rank in (RANK, -1 - RANK))
    logs = _widening([below, above], network, share(DETAIL * prior))
    factors = (logs * share(prior * network.config.additions)).exp()
    calibration.widening.mul_(factors.to(calibration.widening))
    gain = _mean_gain(held_out, offsets[..., -1 - RANK] - offsets[..., RANK]) / factors.mean()
    gaps = _tails(errors, offsets, tuning.levels, share(DETAIL * prior))
    reshaping = calibration.reshaping
    reshaping.copy_(reshaping @ torch.block_diag(gaps, gain.view(1, 1)).to(reshaping))

    # A total over the horizon is one forecast where its steps are several, so it tells less.
    scores = normal_scores(above.where(errors > 0, -below).transpose(0, 1).flatten(1))
    by_step = scores.unflatten(1, (len(errors), -1)).flatten(0, 1)
    update_loadings(calibration.step_loadings, by_step, share(prior * network.horizon**0.5))
    update_loadings(table["loadings"], scores.T, share(prior))

    table["dispersion"].lerp_(_dispersion(held_out).to(table["dispersion"]), share(0))
    calibration.growth.copy_(_growth(rest, training, network))
