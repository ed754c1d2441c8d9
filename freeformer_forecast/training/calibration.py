"""Calibrate intervals and paths on held-out forecasts."""

import numpy as np
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.cycles import tamed
from freeformer_forecast.training.held_out import HeldOut
from freeformer_forecast.training.windows import Array, Windows, fixed_sample

# The quantiles at this place from each end bound the interval that is made to cover: 80%.
RANK = 1
MAX_ROWS = 2**13


def _widening(ratios: Tensor, level: float, network: FreEformer, evidence: float) -> Tensor:
    """For each step, the log of the factor that leaves ``level`` of the errors beyond one side."""

    def needed(values: Tensor) -> float:
        values = values[~values.isnan()]
        return (
            float(np.log(np.quantile(values.numpy(), 1 - level).clip(0.1, 10)))
            if len(values)
            else 0
        )

    ratios = ratios.flatten(0, 1)
    ratios = ratios[:: len(ratios) // MAX_ROWS + 1]
    pooled, shares = needed(ratios), network.shares.cpu()
    by_knot = torch.tensor([needed(ratios[:, share > 0]) - pooled for share in shares]).to(shares)
    trust = evidence / (evidence + 10 * network.tuning.prior_evidence)
    return pooled + trust * by_knot @ shares


def _loadings(scores: Tensor, rank: int) -> Tensor:
    """Loadings (columns, rank) for the correlations of (rows, columns), by probabilistic PCA."""
    scores = scores / scores.square().sum(0).sqrt().clamp(min=1e-9)
    count = min(rank, *scores.shape)
    _, values, vectors = torch.svd_lowrank(scores, min(count + 4, *scores.shape), niter=4)
    variances = values[:count].square()
    n_rest = scores.shape[1] - count
    noise = (scores.square().sum() - variances.sum()) / n_rest if n_rest else variances[-1]
    loadings = vectors[:, :count] * (variances - noise).clamp(min=0).sqrt()
    return torch.nn.functional.pad(loadings, (0, rank - count))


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
    evidence = windows.evidence()
    earlier = min(float(calibration.evidence), 10 * tuning.prior_evidence)
    share = evidence / (evidence + earlier + tuning.prior_evidence * network.config.additions)
    # A total over the horizon is one forecast, where its steps were several.
    by_total = evidence / (evidence + earlier + tuning.prior_evidence * network.horizon**0.5)
    calibration.evidence.add_(evidence)
    errors = held_out.target - held_out.median
    ratios = [errors / held_out.offsets[..., rank] for rank in (RANK, -1 - RANK)]
    # A value on a bound, or a constant, says nothing about the spread.
    finite = (ratio.where(ratio.isfinite(), torch.nan) for ratio in ratios)
    logs = torch.stack([_widening(one, tuning.levels[RANK], network, evidence) for one in finite])
    # A spell that was high or low throughout shows how far off one can be, not on which side.
    logs = logs.exp().mean(0).log()
    # A calm spell proves less than a wild one, so a spread that was learned narrows only half-way.
    logs = logs.where(logs > 0, logs / (1 + network.config.additions))
    calibration.widening.mul_((share * logs).exp().to(calibration.widening))

    # Normal scores, by rank among each column's standardised errors.
    standard = ratios[1].where(errors > 0, -ratios[0]).transpose(0, 1).flatten(1)
    counts = standard.isfinite().sum(1, keepdim=True)
    standard = standard.where(standard.isfinite(), torch.inf).contiguous()
    ordered = standard.sort().values
    ranks = torch.searchsorted(ordered, standard) + torch.searchsorted(
        ordered, standard, right=True
    )
    scores = torch.special.ndtri(ranks / (2 * counts)).where(standard.isfinite(), 0).float()
    scores = scores.unflatten(1, (len(errors), -1))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        by_step = scores.flatten(0, 1)
        by_step = by_step[:: len(by_step) // MAX_ROWS + 1]
        old = calibration.step_loadings.cpu().float()
        calibration.step_loadings.copy_(
            _blend(old, _loadings(by_step, tuning.copula_rank), by_total)
        )
        by_column = scores.flatten(1).T
        by_column = by_column[:: len(by_column) // MAX_ROWS + 1]
        found = _loadings(by_column, tuning.copula_rank)
        table["loadings"].copy_(_blend(table["loadings"].cpu().float(), found, share))

    # The method of moments, with each count weighted as a negative binomial's would be.
    mean, seen = held_out.mean.clamp(min=1e-3).double(), ~errors.isnan()
    excess = ((held_out.target - mean).square() - mean).where(seen, 0) / (1 + mean).square()
    dispersion = excess.sum((0, 2)) / (mean / (1 + mean)).square().where(seen, 0).sum((0, 2)).clamp(
        min=1e-9
    )
    table["dispersion"].lerp_(
        dispersion.clamp(min=0)[:, None].to(table["dispersion"]), evidence / (evidence + earlier)
    )
    calibration.growth.copy_(_growth(rest, training, network))


def _blend(old: Tensor, new: Tensor, share: float) -> Tensor:
    """The loadings of a weighted mean of two correlation matrices, at the same rank."""
    both = torch.cat([old * (1 - share) ** 0.5, new * share**0.5], 1)
    _, _, directions = torch.linalg.svd(both, full_matrices=False)
    loadings = both @ directions[: old.shape[1]].T
    return torch.nn.functional.pad(loadings, (0, old.shape[1] - loadings.shape[1]))
