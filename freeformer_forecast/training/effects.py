"""Fit the future covariates' effect: a sparse robust regression, and an MLP on what it leaves.

Both are fitted on changes between nearby rows. Changes have no level, and two series that merely
wander alike do not pass for cause and effect.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.covariates import hidden_layer
from freeformer_forecast.training.cycles import column_quantiles, fit_profiles, tamed
from freeformer_forecast.training.sizes import standardise_by, store
from freeformer_forecast.training.windows import Array, Windows, fixed_sample

MAX_PAIRS = 2**16
MAX_TERMS = 16
PAIRS_PER_STEP = 256
STEPS_PER_EPOCH = 100


class Pairs(NamedTuple):
    """Rows whose change is to be explained."""

    before: Array
    after: Array

    def changes(self, values: Array | Tensor) -> Array:
        return values[self.after] - values[self.before]  # type: ignore[return-value]


def _pairs(windows: Windows) -> Pairs:
    """From each window's last row to some of the rows ahead."""
    limit = max(1_024, MAX_PAIRS // int(windows.n_variates**0.5))
    chosen = np.repeat(fixed_sample(len(windows), limit), np.clip(limit // len(windows), 1, 8))
    before, reach = windows.origins[chosen] - 1, windows.shape.shift + max(windows.shape.horizon, 8)
    room = np.minimum(windows.limits[windows.owners[chosen]] - before - 1, reach)
    return Pairs(before, before + np.random.default_rng(0).integers(1, room + 1))


def _features(network: FreEformer, windows: Windows) -> tuple[Tensor, Tensor]:
    """The covariate model's linear terms and MLP inputs on every row."""
    lengths, results = windows.ends - windows.firsts, []
    position = (
        np.full(len(windows.target), np.nan) if windows.position is None else windows.position
    )
    for length in np.unique(lengths):
        rows = windows.firsts[lengths == length, None] + np.arange(length)
        waves = network.calendar.waves(torch.from_numpy(position[rows]))
        values = torch.from_numpy(windows.future_covariates[rows])
        parts = network.exogenous.covariates.features(values, waves)
        results.append((torch.from_numpy(rows).flatten(), *(part.flatten(0, 1) for part in parts)))
    order, linear, inputs = (torch.cat(parts) for parts in zip(*results, strict=True))
    return linear[order.argsort()], inputs[order.argsort()]


def row_effects(network: FreEformer, windows: Windows) -> Array:
    """(rows, variates), as the network works them out for a window."""
    basis = network.exogenous.covariates.basis(*_features(network, windows))
    return (basis @ network.columns["effects"].T).numpy()


def choose_covariates(network: FreEformer, windows: Windows) -> None:
    """Set the model's scaling, and of too many covariates take those that tell most."""
    model, values = network.exogenous.covariates, windows.future_covariates
    if values.shape[1] > len(model.used):
        pairs = _pairs(windows)
        pairs = Pairs(*(rows[:: len(rows) // 8_192 + 1] for rows in pairs))
        targets = np.nan_to_num(pairs.changes(tamed(windows.visible())))
        targets = targets / np.linalg.norm(targets, axis=0).clip(1e-300)
        scores = np.zeros(values.shape[1])
        for block in np.array_split(np.arange(values.shape[1]), values.shape[1] // 256 + 1):
            centred = tamed(values[:, block].astype(np.float64))
            for terms in map(np.nan_to_num, map(pairs.changes, (centred, np.abs(centred)))):
                fits = terms.T @ targets / np.linalg.norm(terms, axis=0).clip(1e-300)[:, None]
                scores[block] += np.square(fits).sum(1)
        model.used.copy_(torch.from_numpy(np.sort(np.argsort(-scores)[: len(model.used)])))
    used = values[:, model.used.numpy()]
    standardise_by(model.standardise, used)
    scores = model.standardise(torch.from_numpy(used)).nan_to_num()
    model.limits.copy_(torch.stack([scores.amin(0), scores.amax(0)]))


def _huber(terms: Array, targets: Array) -> tuple[Array, Array]:
    """Huber's regression, and its clipped residuals.

    The threshold starts wide and narrows, so that a rare event's large effect is no outlier.
    """
    solver = np.linalg.pinv(terms.T @ terms, rcond=1e-9) @ terms.T
    weights, misses = np.zeros((terms.shape[1], targets.shape[1])), np.nan_to_num(targets)
    reach = np.abs(misses).max(0)
    for _ in range(24):
        weights += solver @ misses.clip(-reach, reach)
        misses = np.nan_to_num(targets - terms @ weights)
        typical = np.abs(misses.clip(-reach, reach)).mean(0)
        reach = np.maximum(reach / 2, 2 * typical)
    return weights, misses.clip(-reach, reach)


def _sparse_regression(terms: Array, targets: Array, pairs: Pairs, least_t: float) -> Array:
    """Add terms one at a time while they are significant (orthogonal matching pursuit)."""
    weights, chosen, rest = np.zeros((terms.shape[1], targets.shape[1])), [], terms.copy()
    misses, sizes = _huber(terms[:, :0], targets)[1], np.square(terms).sum(0)
    # Pairs share rows, which makes fewer of them count.
    overlap = 2 * len(terms) / len(np.unique(pairs.after))
    stretches = np.linspace(0, len(terms), 32, endpoint=False).astype(int)
    for _ in range(min(MAX_TERMS, terms.shape[1])):
        left = np.square(rest).sum(0)
        is_open = left > 1e-6 * sizes
        gains = np.square(rest.T @ misses) / np.where(is_open, left, np.inf)[:, None]
        best = int((gains / misses.var(0).clip(1e-300)).sum(1).argmax())
        if not is_open[best]:
            break
        fitted, misses = _huber(terms[:, [*chosen, best]], targets)
        # The larger of the classical and the cluster-robust variance.
        by_stretch = np.add.reduceat(rest[:, [best]] * misses, stretches)
        variance = np.maximum(overlap * misses.var(0) * left[best], np.square(by_stretch).sum(0))
        squared_t = np.square(fitted[-1] * left[best]) / variance.clip(1e-300)
        if max(squared_t.mean() * 2, squared_t.max() - 2 * np.log(len(squared_t))) < least_t**2 * (
            1 + (len(squared_t) == 1)
        ):
            break
        chosen.append(best)
        weights[chosen] = fitted
        rest -= np.outer(rest[:, best], rest[:, best] @ rest / left[best])
    return weights


class Fit(NamedTuple):
    """One way to explain the target. ``weights`` are the columns' (basis, variates)."""

    is_proportional: bool
    weights: Tensor
    first: Tensor
    second: Tensor


class Problem:
    """The rows of one kind of effect: the target itself if additive, or else its logarithm."""

    def __init__(
        self, network: FreEformer, windows: Windows, sizes: Array, is_proportional: bool
    ) -> None:
        self.network, self.windows, self.is_proportional = network, windows, is_proportional
        self.pairs, self.sizes, self.target = _pairs(windows), sizes, windows.visible()
        self.linear, self.inputs = _features(network, windows)
        values = self.target / sizes
        if is_proportional:
            means = pd.DataFrame(self.target).groupby(windows.row_owners).transform("mean")
            values = np.log((self.target + means.to_numpy() / 100).clip(1e-300))
        changes = np.abs(np.nan_to_num(self.pairs.changes(tamed(values)))).mean(0)
        self.unit = np.where(changes > 0, changes, 1)
        self.values = (values - column_quantiles(values, [0.5])) / self.unit

    def without_cycles(self, values: Array) -> Array:
        network = self.network
        return values - fit_profiles(network.calendar, self.windows, values, network.tuning)[1]

    def effects(self, fit: Fit) -> Array:
        basis = torch.cat([self.linear, hidden_layer(self.inputs, fit.first, fit.second)], -1)
        return (basis @ fit.weights).detach().numpy()

    def rest(self, fit: Fit) -> Array:
        """What neither the effect nor the calendar explains."""
        return self.without_cycles(self.values - self.effects(fit))

    def error(self, fit: Fit) -> float:
        """In the data's units, so that the two kinds can be compared."""
        effects = self.effects(fit) * self.unit
        factor = np.exp(effects) if self.is_proportional else np.ones_like(effects)
        shift = 0 * effects if self.is_proportional else effects * self.sizes
        is_open = factor > self.network.tuning.least_factor * np.median(factor, 0)
        base = np.where(is_open, self.target / factor - shift, np.nan)
        cycles = base - self.without_cycles(base / self.sizes) * self.sizes
        before, after = self.pairs
        level = pd.DataFrame(base - cycles).ffill().to_numpy()[before]
        forecast = (level + np.nan_to_num(cycles[after]) + shift[after]) * factor[after]
        units = self.windows.units[self.windows.row_owners[after]]
        return float(
            np.nan_to_num(np.abs(forecast - self.target[after]) / units).clip(max=30).mean()
        )

    def linear_fit(self) -> Fit:
        model = self.network.exogenous.covariates
        # By Frisch and Waugh, the calendar leaves both sides.
        terms = self.pairs.changes(self.without_cycles(self.linear.double().numpy()))
        targets = self.pairs.changes(self.without_cycles(self.values))
        least_t = self.network.tuning.significance
        weights = torch.zeros(model.n_basis - 1, self.windows.n_variates, dtype=torch.float32)
        weights[: model.n_linear] = torch.from_numpy(
            _sparse_regression(terms, targets, self.pairs, least_t)
        )
        return Fit(self.is_proportional, weights, model.first.float(), model.second.float())

    @torch.enable_grad()
    def deepened(self, start: Fit, epochs: int, held_out: "Problem | None") -> Fit:
        """Train the MLP. With ``held_out``, return its best epoch, or ``start`` if none gains."""
        tuning, n_linear = self.network.tuning, self.linear.shape[1]
        trained = [start.first.clone(), start.second.clone(), start.weights[n_linear:].clone()]
        rate = tuning.covariate_rate / (1 if held_out else 4)
        optimiser = torch.optim.AdamW(
            [w.requires_grad_() for w in trained], rate, weight_decay=0.05, fused=True
        )
        averaged = [weight.detach().clone() for weight in trained]

        def current() -> Fit:
            first, second, last = (weight.clone() for weight in averaged)
            return Fit(
                self.is_proportional, torch.cat([start.weights[:n_linear], last]), first, second
            )

        best, best_epoch = start, 0
        lowest = held_out.miss(start, self) * (1 - tuning.covariate_gain) if held_out else 0
        rows, linear = torch.tensor(np.stack(self.pairs)), self.linear @ start.weights[:n_linear]
        for epoch in range(epochs):
            fit = current()
            # Backfitting: the calendar is estimated anew on what the effect leaves.
            values = torch.from_numpy(self.rest(fit) + self.effects(fit)).float() - linear
            targets = values[rows[1]] - values[rows[0]]
            for _ in range(STEPS_PER_EPOCH):
                chosen = torch.randint(len(targets), (PAIRS_PER_STEP,))
                before, after = hidden_layer(self.inputs[rows[:, chosen]], *trained[:2])
                misses = ((after - before) @ trained[2] - targets[chosen]).nan_to_num()
                optimiser.zero_grad()
                misses.abs().mean().backward()
                optimiser.step()
                torch._foreach_lerp_(averaged, [w.detach() for w in trained], 2 / STEPS_PER_EPOCH)
            if held_out is None:
                best = current()
            elif (miss := held_out.miss(current(), self)) < lowest:
                best, best_epoch, lowest = current(), epoch + 1, miss
            elif epoch + 1 - best_epoch >= max(2, epoch // 3):
                break
        return best

    def miss(self, fit: Fit, training: "Problem") -> float:
        """The mean unexplained change, for a fit in ``training``'s unit."""
        rest = self.rest(
            fit._replace(weights=fit.weights * torch.tensor(training.unit / self.unit).float())
        )
        return float(np.abs(np.nan_to_num(self.pairs.changes(rest))).clip(max=30).mean())

    def write(self, fit: Fit) -> None:
        """Into the network, centred so that a usual step has no effect."""
        model, table = self.network.exogenous.covariates, self.network.columns
        present = ~np.isnan(self.target).all(0)
        usual = np.median(self.effects(fit), 0, keepdims=True)
        weights = np.concatenate([fit.weights.numpy(), -usual])
        store(table["effects"], (weights * (self.unit if fit.is_proportional else 1)).T, present)
        store(table["effect_unit"], self.unit[:, None] * (not fit.is_proportional), present)
        store(table["is_proportional"], np.full((len(present), 1), fit.is_proportional), present)
        model.first.copy_(fit.first)
        model.second.copy_(fit.second)


def fit_effects(
    network: FreEformer,
    windows: Windows,
    sizes: Array,
    held_out: tuple[Windows, Array] | None,
    epochs: int,
) -> Fit:
    """Fit additive effects and, if the data has no negative value, proportional ones."""
    kinds = (False,) if (windows.target < 0).any() else (False, True)
    candidates = []
    for is_proportional in kinds:
        problem = Problem(network, windows, sizes, is_proportional)
        fit = problem.linear_fit()
        if held_out is not None:
            check = Problem(network, *held_out, is_proportional)
            fit = problem.deepened(fit, min(epochs, 2), check)
        candidates.append((problem.error(fit), is_proportional, problem, fit))
    _, is_proportional, problem, fit = min(candidates)
    if held_out is not None and fit.weights[problem.linear.shape[1] :].any():
        fit = problem.deepened(fit, epochs - 2, Problem(network, *held_out, is_proportional))
    problem.write(fit)
    return fit._replace(weights=fit.weights * torch.tensor(problem.unit).float())


def refit_effects(
    network: FreEformer, windows: Windows, sizes: Array, fit: Fit, epochs: int
) -> None:
    """Take in the held-out rows, keeping the kind of effect and whether it has an MLP."""
    problem = Problem(network, windows, sizes, fit.is_proportional)
    if fit.weights[problem.linear.shape[1] :].any():
        start = fit._replace(weights=fit.weights / torch.tensor(problem.unit).float())
        problem.write(problem.deepened(start, epochs, None))
    else:
        problem.write(problem.linear_fit())
