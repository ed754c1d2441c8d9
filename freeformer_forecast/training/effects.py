"""Fit the future covariates' effect: a sparse robust regression, and an MLP on what it leaves.

Both are fitted on changes between nearby rows. Changes have no level, and two series that merely
wander alike do not pass for cause and effect.
"""

from collections.abc import Iterator
from itertools import count, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.covariates import hidden_layer
from freeformer_forecast.training.cycles import Profiles, column_quantiles, fit_profiles, tamed
from freeformer_forecast.training.regression import sparse_regression
from freeformer_forecast.training.sizes import standardise_by, store
from freeformer_forecast.training.windows import Array, Windows, fixed_sample

MAX_PAIRS = 2**15
PAIRS_PER_STEP = 256
STEPS_PER_EPOCH = 100


class Pairs(NamedTuple):
    """Rows whose change is to be explained."""

    before: Array
    after: Array

    def changes(self, values: Array) -> Array:
        return values[self.after] - values[self.before]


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


class Fit(NamedTuple):
    """One way to explain the target."""

    is_proportional: bool
    weights: Tensor
    """(basis without its constant, variates), in the target's units or its logarithm's."""
    first: Tensor
    second: Tensor

    def effects(self, linear: Tensor, inputs: Tensor) -> Array:
        n_linear = linear.shape[-1]
        effects = linear @ self.weights[:n_linear]
        if self.weights[n_linear:].any():
            effects += hidden_layer(inputs, self.first, self.second) @ self.weights[n_linear:]
        return effects.numpy()


class Rows:
    """Some windows' rows, with the target in the form in which an effect adds to it."""

    def __init__(self, network: FreEformer, windows: Windows, sizes: Array, floor: Array) -> None:
        self.network, self.windows, self.sizes = network, windows, sizes
        self.pairs, self.target = _pairs(windows), windows.visible() - floor
        self.floor = floor
        self.linear, self.inputs = _features(network, windows)

    def values(self, is_proportional: bool) -> Array:
        values = self.target / self.sizes
        if is_proportional:
            means = pd.DataFrame(self.target).groupby(self.windows.row_owners).transform("mean")
            # The offset keeps a zero finite, at about a hundredth of the level.
            values = np.log((self.target.clip(0) + means.to_numpy() / 100).clip(1e-300))
        return values - column_quantiles(values, [0.5])

    def cycles(self, values: Array) -> Profiles:
        return fit_profiles(self.network.calendar, self.windows, values, self.network.tuning)

    def linear_fit(self, is_proportional: bool) -> Fit:
        model, values = self.network.exogenous.covariates, self.values(is_proportional)
        # By Frisch and Waugh, the calendar leaves both sides.
        terms, targets = (
            self.pairs.changes(x - self.cycles(x).by_row)
            for x in (self.linear.double().numpy(), values)
        )
        overlap = 2 * len(terms) / len(np.unique(self.pairs.after))
        found = sparse_regression(terms, targets, overlap, self.network.tuning.significance)
        weights = F.pad(torch.from_numpy(found).float(), (0, 0, 0, len(model.second) - 1))
        return Fit(is_proportional, weights, model.first.float(), model.second.float())

    def error(self, fit: Fit) -> float:
        """Of a naive forecast with this effect, in the data's units, to compare the two kinds."""
        effects, (before, after) = fit.effects(self.linear, self.inputs), self.pairs
        effects = effects - np.median(effects, 0)
        factor, shift = (
            np.exp(effects * fit.is_proportional),
            effects * self.sizes * (not fit.is_proportional),
        )
        base = (
            self.target / np.where(factor > self.network.tuning.least_factor, factor, np.nan)
            - shift
        )
        cycles = np.nan_to_num(self.cycles(base / self.sizes).by_row * self.sizes)
        level = pd.DataFrame(base - cycles).ffill().to_numpy()[before]
        misses = (level + cycles[after] + shift[after]) * factor[after] - self.target[after]
        return _mean_size(misses / self.windows.units[self.windows.row_owners[after]])

    def write(self, fit: Fit) -> None:
        """Into the network, centred so that a usual step has no effect."""
        model, table = self.network.exogenous.covariates, self.network.columns
        present, weights = ~np.isnan(self.target).all(0), fit.weights.numpy().T
        usual = np.median(fit.effects(self.linear, self.inputs), 0)
        store(table["effects"], np.column_stack([weights, -usual]), present)
        store(table["is_proportional"], np.full((len(present), 1), fit.is_proportional), present)
        store(table["floor"], self.floor[:, None] * fit.is_proportional, present)
        model.first.copy_(fit.first)
        model.second.copy_(fit.second)


def _mean_size(scores: Array) -> float:
    """A sentinel must not decide a comparison."""
    return float(np.abs(np.nan_to_num(scores)).clip(max=30).mean())


def _deepen(
    rows: Rows, start: Fit, rate: float, held_out: Rows | None = None
) -> Iterator[tuple[float, Fit]]:
    """Train the MLP. Yields the start and then each epoch, after its held-out error."""
    values, n_linear = rows.values(start.is_proportional), rows.linear.shape[1]
    unit = np.abs(np.nan_to_num(rows.pairs.changes(tamed(values)))).mean(0).clip(1e-30)
    scale, pairs = torch.from_numpy(unit).float(), torch.tensor(np.stack(rows.pairs))
    averaged = [start.first.clone(), start.second.clone(), start.weights[n_linear:] / scale]
    trained = [weight.clone().requires_grad_() for weight in averaged]
    optimiser = torch.optim.AdamW(trained, rate, weight_decay=0.05, fused=True)
    if held_out is not None:
        checked = np.stack(held_out.pairs)[:, :: len(held_out.pairs.after) // 4_096 + 1]
        check_values = held_out.values(start.is_proportional)[checked]
        check_inputs = held_out.linear[checked], held_out.inputs[checked]
        position = held_out.windows.position
    for epoch in count():
        weights = torch.cat([start.weights[:n_linear], averaged[2] * scale])
        fit, error = (
            Fit(start.is_proportional, weights, averaged[0].clone(), averaged[1].clone()),
            0.0,
        )
        # Backfitting: the calendar is estimated anew on what the effect leaves, ever more rarely.
        if epoch & (epoch - 1) == 0:
            effects = fit.effects(rows.linear, rows.inputs)
            cycles = rows.cycles(values - effects)
            rest = values - cycles.by_row - (rows.linear @ weights[:n_linear]).numpy()
            targets = torch.from_numpy(rows.pairs.changes(rest) / unit).float()
            # An error in a logarithm matters more where the values are larger.
            logs = torch.from_numpy(effects - np.median(effects, 0))[pairs].amax(0)
            counts = (logs.clamp(0, 3) * start.is_proportional / 2).exp()
        if held_out is not None:
            left = check_values - fit.effects(*check_inputs)
            if position is not None:
                left = left - cycles.at(rows.network.calendar, position[checked])
            error = _mean_size((left[1] - left[0]) / unit)
        yield error, fit
        for _ in range(STEPS_PER_EPOCH):
            chosen = torch.randint(len(targets), (PAIRS_PER_STEP,))
            with torch.enable_grad():
                before, after = hidden_layer(rows.inputs[pairs[:, chosen]], *trained[:2])
                misses = ((after - before) @ trained[2] - targets[chosen]).nan_to_num()
                optimiser.zero_grad()
                # A group lasso, so that the inputs that tell nothing drop out.
                lasso = rows.network.tuning.covariate_lasso * trained[0].norm(dim=1).sum()
                ((misses.abs() * counts[chosen]).mean() + lasso).backward()
            optimiser.step()
            get_ema_multi_avg_fn(1 - 2 / STEPS_PER_EPOCH)(averaged, trained, 0)


def fit_effects(rows: Rows, held_out: Rows | None, epochs: int) -> Fit:
    """Try an additive effect and a proportional one, and keep the better.

    Held-out rows decide whether the MLP is used, and when its training stops.
    """
    tuning, candidates = rows.network.tuning, []
    evidence = held_out.windows.evidence() if held_out else 1
    margin = tuning.covariate_gain + tuning.chance_gain / evidence**0.5
    for is_proportional in (False, True):
        course = _deepen(rows, rows.linear_fit(is_proportional), tuning.covariate_rate, held_out)
        error, linear = next(course)
        seen = [(error * (1 - margin), linear), *islice(course, 2 * bool(held_out))]
        candidates.append((rows.error(min(seen, key=itemgetter(0))[1]), seen, course))
    _, seen, course = min(candidates, key=itemgetter(0))
    while True:
        best = min(range(len(seen)), key=lambda epoch: seen[epoch][0])
        if held_out is None or len(seen) > min(epochs, best + max(2, len(seen) // 3)):
            break
        seen.append(next(course))
    rows.write(seen[best][1])
    return seen[best][1]


def refit_effects(rows: Rows, fit: Fit, epochs: int) -> None:
    """Take in the held-out rows, keeping the kind of effect and whether it has an MLP."""
    if fit.weights[rows.linear.shape[1] :].any():
        *_, (_, fit) = islice(
            _deepen(rows, fit, rows.network.tuning.covariate_rate / 4), epochs + 1
        )
    else:
        fit = rows.linear_fit(fit.is_proportional)
    rows.write(fit)
