"""A sparse, robust linear regression for many targets at once."""

import numpy as np

from freeformer_forecast.training.windows import Array

MAX_TERMS = 16
HUBER_STEPS = 24
CLUSTERS = 32


def huber(terms: Array, targets: Array) -> tuple[Array, Array]:
    """Huber's regression, and its clipped residuals. A NaN target counts for nothing.

    The threshold starts wide and narrows, so that a rare event's large effect is no outlier.
    """
    solver = np.linalg.pinv(terms.T @ terms, rcond=1e-9) @ terms.T
    weights, misses = np.zeros((terms.shape[1], targets.shape[1])), np.nan_to_num(targets)
    observed, targets, reach = ~np.isnan(targets), misses.copy(), np.abs(misses).max(0)
    for _ in range(HUBER_STEPS):
        weights += solver @ misses
        misses = (targets - terms @ weights) * observed
        reach, wider = np.maximum(reach / 3, 2 * np.minimum(np.abs(misses), reach).mean(0)), reach
        misses.clip(-reach, reach, out=misses)
        if (reach > 0.95 * wider).all():
            break
    return weights, misses


def sparse_regression(terms: Array, targets: Array, overlap: float, least_t: float) -> Array:
    """Add terms one at a time while they are significant (orthogonal matching pursuit).

    The rows are in order of time, and ``overlap`` of them hold one independent observation.
    """
    weights, rest = np.zeros((terms.shape[1], targets.shape[1])), terms.copy()
    misses, sizes = huber(terms[:, :0], targets)[1], np.square(terms).sum(0)
    clusters = np.linspace(0, len(terms), min(CLUSTERS, len(terms)), endpoint=False).astype(int)
    chosen: list[int] = []
    for _ in range(min(MAX_TERMS, terms.shape[1])):
        left = np.square(rest).sum(0)
        is_open = left > 1e-6 * sizes
        gains = np.square(rest.T @ misses) / np.where(is_open, left, np.inf)[:, None]
        best = int((gains / misses.var(0).clip(1e-300)).sum(1).argmax())
        if not is_open[best]:
            break
        fitted, misses = huber(terms[:, [*chosen, best]], targets)
        # The larger of the classical and the cluster-robust variance.
        by_cluster = np.add.reduceat(rest[:, [best]] * misses, clusters)
        variance = np.maximum(overlap * misses.var(0) * left[best], np.square(by_cluster).sum(0))
        squared_t = np.square(fitted[-1] * left[best]) / variance.clip(1e-300)
        # The largest among many targets is this much higher by chance.
        if squared_t.max() < least_t**2 + 2 * np.log(len(squared_t)):
            break
        chosen.append(best)
        weights[chosen] = fitted
        rest -= np.outer(rest[:, best], rest[:, best] @ rest / left[best])
    return weights
