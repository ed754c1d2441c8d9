"""Fit what gradient descent does not: scaling, covariate effects, calendar and leaders."""

import copy

import numpy as np
import pandas as pd
import torch

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.leaders import Leaders
from freeformer_forecast.training import effects
from freeformer_forecast.training.cycles import column_quantiles, fit_profiles
from freeformer_forecast.training.held_out import held_out_loss
from freeformer_forecast.training.leaders import fit_leaders, leading_covariates
from freeformer_forecast.training.sizes import fit_sizes, standardise_by, store
from freeformer_forecast.training.windows import Array, Windows

SURE_REPEATS = 8


class Estimator:
    """``fit`` uses the training rows alone, and ``refit`` takes in the held-out ones."""

    def __init__(self, network: FreEformer, epochs: int) -> None:
        self.network, self.epochs, self.keeps_earlier = network, epochs, False
        self.n_cycles = len(network.calendar.periods)
        self.effects: effects.Fit | None = None
        self.floor = np.zeros(network.n_variates)
        self.rest = np.zeros((0, 0))
        """The target without its calendar and covariate effects."""

    @torch.no_grad()
    def fit(self, training: Windows, held_out: Windows | None, *, is_first: bool) -> None:
        """An earlier fit's estimates stay if these rows give clearly worse ones, as a few do."""
        network, earlier, bar = self.network, {}, np.inf
        if not is_first:
            self._attach(held_out)
            earlier = copy.deepcopy(network.state_dict())
            bar = -np.inf if held_out is None else held_out_loss(network, held_out, None)
            is_new = network.columns["usual_level"][:, 0].isnan().numpy()
            bar = np.inf if (is_new & ~np.isnan(training.target).all(0)).any() else bar
        elif isinstance(network.leaders, Leaders):
            # An unfitted network reads every past covariate, and none is known to lead yet.
            network.leaders.is_leading.zero_()
        for scaler, values in (
            (network.past, training.past_covariates),
            (network.context.static, training.static_covariates),
        ):
            # Trained weights belong to the first scaling, unless that saw no change.
            if values is not None and (is_first or not scaler.inverse_deviation.all()):
                standardise_by(scaler, values.reshape(-1, values.shape[-1]))
        if network.exogenous.n_covariates:
            effects.choose_covariates(network, training)
            self.floor = np.fmin.reduce(training.visible(), initial=0)
            check = None if held_out is None else self._rows(held_out, fit_sizes(network, held_out))
        sizes = fit_sizes(network, training)
        if network.exogenous.n_covariates:
            self.effects = effects.fit_effects(self._rows(training, sizes), check, self.epochs)
        self._attach(training, held_out)
        self._fit_cycles(training, sizes)
        if held_out is not None and self._drop_cycles(held_out):
            self._fit_cycles(training, sizes)
        self._fit_leaders(training, held_out)

        if not is_first:
            loss = 0 if held_out is None else held_out_loss(network, held_out, None)
            self.keeps_earlier = loss > bar * (1 + network.tuning.covariate_gain)
        if self.keeps_earlier:
            network.load_state_dict(earlier)
            training.profiles = None
            self._attach(training, held_out)

    @torch.no_grad()
    def refit(self, windows: Windows) -> None:
        if self.keeps_earlier:
            return self._attach(windows)
        sizes = fit_sizes(self.network, windows)
        if self.effects is not None:
            epochs = max(1, round(self.network.tuning.refit_share * self.epochs / 2))
            effects.refit_effects(self._rows(windows, sizes), self.effects, epochs)
        self._attach(windows)
        self._fit_cycles(windows, sizes)
        return self._fit_leaders(windows)

    def _rows(self, windows: Windows, sizes: Array) -> effects.Rows:
        return effects.Rows(self.network, windows, sizes, self.floor)

    def _drop_cycles(self, held_out: Windows) -> bool:
        """Leave out the longest cycles while the held-out forecasts gain by it."""
        network, profiles = self.network, self.network.columns["profiles"]
        sample = held_out.subset(slice(None, None, 2))
        # A panel's profile may suit none of its series. One series' is sound if it repeats often.
        often = sum(period * SURE_REPEATS <= len(self.rest) for period in network.calendar.periods)
        least = max(1, often) if len(held_out.tables) == 1 else 0
        lowest = held_out_loss(network, sample, None) if self.n_cycles > least else 0
        while self.n_cycles > least:
            kept, first = profiles.clone(), sum(network.calendar.sizes[: self.n_cycles - 1])
            profiles[:, first:] = 0
            if not profiles.equal(kept):
                if (loss := held_out_loss(network, sample, None)) >= lowest:
                    profiles.copy_(kept)
                    break
                lowest = loss
            self.n_cycles -= 1
        return self.n_cycles < len(network.calendar.sizes)

    def _fit_cycles(self, windows: Windows, sizes: Array) -> None:
        network, table, rest = self.network, self.network.columns, windows.visible()
        present = ~np.isnan(rest).all(0)
        if windows.effects is not None:
            is_proportional = table["is_proportional"].numpy().T
            factor = np.exp(windows.effects * is_proportional)
            factor = np.where(factor > network.tuning.least_factor, factor, np.nan)
            rest = (rest - (floor := table["floor"].numpy().T)) / factor + floor
            rest = rest - windows.effects * ~is_proportional * sizes
        levels = pd.DataFrame(rest).groupby(windows.row_owners).transform("median").to_numpy()
        rest = rest - levels
        cycles = fit_profiles(
            network.calendar, windows, rest / sizes, network.tuning, self.n_cycles
        )
        store(table["profiles"], cycles.values.T, present)
        if network.calendar.periods:
            # A profile that has seen a window's targets would be trusted too much.
            windows.profiles = cycles.cross_fitted.transpose(0, 2, 1), cycles.folds
        self.rest = rest - np.nan_to_num(cycles.by_row * sizes)
        if network.config.additions:
            low, middle, high = column_quantiles(self.rest + levels, [0.05, 0.5, 0.95])
            # Series of different size have no usual level in common.
            deviation = (high - low) / 3 * (sizes == 1).all(0)
            store(table["usual_rest"], np.stack([middle, deviation], -1), present)

    def _fit_leaders(self, windows: Windows, held_out: Windows | None = None) -> None:
        if isinstance(self.network.leaders, Leaders):
            fit_leaders(self.network, windows, self.rest)
            self._narrow(windows, held_out)

    def _narrow(self, *sets: Windows | None) -> None:
        """Have the windows hand out only the past covariates that lead."""
        for windows in filter(None, sets):
            windows.past_columns = leading_covariates(self.network)

    def _attach(self, *sets: Windows | None) -> None:
        """Work out the future covariates' effect once for each row, and not for each window."""
        self._narrow(*sets)
        found: dict[int, Array] = {}
        for windows in filter(None, sets if self.network.exogenous.n_covariates else ()):
            if (rows := id(windows.target)) not in found:
                found[rows] = effects.row_effects(self.network, windows)
            windows.effects = found[rows]
