"""Fit what gradient descent does not: scaling, covariate effects, calendar and leaders."""

import numpy as np
import pandas as pd
import torch

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.leaders import Leaders
from freeformer_forecast.training import effects
from freeformer_forecast.training.cycles import fit_profiles
from freeformer_forecast.training.leaders import fit_leaders
from freeformer_forecast.training.sizes import fit_sizes, standardise_by, store
from freeformer_forecast.training.windows import Array, Windows


class Estimator:
    """``fit`` uses the training rows alone, and ``refit`` takes in the held-out ones."""

    def __init__(self, network: FreEformer, epochs: int) -> None:
        self.network, self.epochs = network, epochs
        self.effects: effects.Fit | None = None
        self.rest = np.zeros((0, 0))
        """The target without its calendar and covariate effects."""

    @torch.no_grad()
    def fit(self, training: Windows, held_out: Windows | None, *, is_first: bool) -> None:
        network = self.network
        for scaler, values in (
            (network.past, training.past_covariates),
            (network.context.static, training.static_covariates),
        ):
            # Trained weights belong to the first scaling, unless that saw no change.
            if values is not None and (is_first or not scaler.inverse_deviation.all()):
                standardise_by(scaler, values.reshape(-1, values.shape[-1]))
        check = None if held_out is None or not network.exogenous.n_covariates else held_out
        held_out_sizes = None if check is None else (check, fit_sizes(network, check))
        sizes = fit_sizes(network, training)
        if network.exogenous.n_covariates:
            effects.choose_covariates(network, training)
            self.effects = effects.fit_effects(
                network, training, sizes, held_out_sizes, self.epochs
            )
        self._fit_cycles_and_leaders(training, sizes)

    @torch.no_grad()
    def refit(self, windows: Windows) -> None:
        sizes = fit_sizes(self.network, windows)
        if self.effects is not None:
            epochs = max(1, round(self.network.tuning.refit_share * self.epochs / 2))
            effects.refit_effects(self.network, windows, sizes, self.effects, epochs)
        self._fit_cycles_and_leaders(windows, sizes)

    def _fit_cycles_and_leaders(self, windows: Windows, sizes: Array) -> None:
        network, table, rest = self.network, self.network.columns, windows.visible()
        present = ~np.isnan(rest).all(0)
        if network.exogenous.n_covariates:
            found = effects.row_effects(network, windows)
            factor = np.exp(found * table["is_proportional"].numpy().T)
            rest = rest / np.where(factor > network.tuning.least_factor, factor, np.nan)
            rest = rest - found * table["effect_unit"].numpy().T * sizes
        levels = pd.DataFrame(rest).groupby(windows.row_owners).transform("median").to_numpy()
        cycles = fit_profiles(network.calendar, windows, (rest - levels) / sizes, network.tuning)
        store(table["profiles"], cycles.values.T, present)
        if network.calendar.periods:
            # A profile that has seen a window's targets would be trusted too much.
            windows.profiles = cycles.cross_fitted.transpose(0, 2, 1), cycles.folds
        self.rest = rest - levels - np.nan_to_num(cycles.by_row * sizes)
        if isinstance(network.leaders, Leaders):
            fit_leaders(network, windows, self.rest)

    @torch.no_grad()
    def attach(self, *sets: Windows | None) -> None:
        """Work out the covariates' effect once for each row, and not for each window."""
        for windows in sets:
            if windows is not None and self.network.exogenous.n_covariates:
                windows.effects = effects.row_effects(self.network, windows)
