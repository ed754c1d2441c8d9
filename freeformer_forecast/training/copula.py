"""Estimate how held-out errors move together over steps and columns, as a Gaussian copula."""

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_ROWS = 2**13


def thinned(rows: Tensor) -> Tensor:
    return rows[:: len(rows) // MAX_ROWS + 1]


def normal_scores(errors: Tensor) -> Tensor:
    """By the rank of their size in each row. A value that is not finite gets 0.

    Each keeps its sign, since an error that lasts through the held-out rows adds up in a total.
    """
    is_known = errors.isfinite()
    sizes = errors.abs().where(is_known, torch.inf).contiguous()
    ordered = sizes.sort().values
    ranks = sum(torch.searchsorted(ordered, sizes, right=right) for right in (False, True))
    levels = 0.5 + ranks / (4 * is_known.sum(1, keepdim=True))
    return (torch.special.ndtri(levels) * errors.sign()).where(is_known, 0).float()


def update_loadings(loadings: Tensor, scores: Tensor, share: float) -> None:
    """Move the correlations that ``loadings`` (columns, rank) imply toward those of ``scores``."""
    rank = loadings.shape[1]
    found = _principal_loadings(thinned(scores), rank)
    both = torch.cat([loadings.cpu().float() * (1 - share) ** 0.5, found * share**0.5], 1)
    blend = both @ torch.linalg.svd(both, full_matrices=False).Vh[:rank].T
    loadings.copy_(F.pad(blend, (0, rank - blend.shape[1])))


def _principal_loadings(scores: Tensor, rank: int) -> Tensor:
    """For the correlations of (rows, columns), by probabilistic PCA (Tipping and Bishop, 1999)."""
    scores = scores / scores.square().sum(0).sqrt().clamp(min=1e-9)
    count = min(rank, *scores.shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, values, vectors = torch.svd_lowrank(scores, min(count + 4, *scores.shape), niter=4)
    variances, n_rest = values[:count].square(), scores.shape[1] - count
    noise = (scores.square().sum() - variances.sum()) / n_rest if n_rest else variances[-1]
    return vectors[:, :count] * (variances - noise).clamp(min=0).sqrt()
