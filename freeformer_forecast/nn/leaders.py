"""Each variate's leaders: other columns, or past covariates, whose surprises it repeats later."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.attention import Links, Tokens
from freeformer_forecast.nn.columns import Columns, ColumnTable
from freeformer_forecast.nn.covariates import Past
from freeformer_forecast.nn.features import last_steps
from freeformer_forecast.nn.gaps import masked_mean
from freeformer_forecast.nn.indexing import take_steps
from freeformer_forecast.nn.scaling import Window
from freeformer_forecast.tuning import Tuning


class Leaders(nn.Module):
    """The sparse B of enhanced attention, and the same links applied at their lags.

    A leader's number is 0 for none, then counts the past covariates, and then the variates.
    `training.leaders` finds them.
    """

    covariate_filters: Tensor
    is_leading: Tensor
    """(past covariates, 1): whether each leads any variate."""
    steps: Tensor

    def __init__(
        self,
        table: ColumnTable,
        n_covariates: int,
        lookback: int,
        steps: Tensor,
        tuning: Tuning,
        *,
        is_linked: bool,
    ) -> None:
        super().__init__()
        self.is_linked = is_linked
        self.n_covariates, self.max_lag = n_covariates, min(tuning.max_lag, lookback)
        self.register_buffer("steps", steps, False)
        self.register_buffer("covariate_filters", torch.zeros(n_covariates, tuning.whitening_order))
        self.register_buffer("is_leading", torch.ones(n_covariates, 1, dtype=torch.bool))
        table.add("leaders", torch.zeros(tuning.n_leaders, dtype=torch.int64))
        table.add("lags", torch.zeros(tuning.n_leaders, dtype=torch.int64))
        table.add("leader_gains", torch.zeros(tuning.n_leaders, dtype=torch.float64))
        # A column's autoregression gives its surprises, and its response to one.
        table.add("filters", torch.zeros(tuning.whitening_order))
        table.add("responses", torch.zeros(self.max_lag))
        table.add("link_logits", torch.zeros(1 + tuning.n_leaders), trained=True)

    def locate(self, columns: Columns) -> Tensor:
        """The leaders' numbers among this batch's variates, and 0 for those that it lacks."""
        leaders, variates, first = columns["leaders"], columns.variates, 1 + self.n_covariates
        if variates is None:
            return leaders
        numbers = torch.arange(first + columns.table.n_variates + 1, device=leaders.device)
        places = (numbers * (numbers < first)).repeat(len(variates), 1)
        here = first + torch.arange(variates.shape[1], device=leaders.device).expand_as(variates)
        places = places.scatter(1, (first + variates).where(variates >= 0, len(numbers) - 1), here)
        return places.gather(1, leaders.flatten(1)).view_as(leaders)

    def links(self, located: Tensor, columns: Columns) -> Links:
        """Each token links to itself, and to its leaders among the variates."""
        own = torch.arange(located.shape[1], device=located.device).expand(len(located), -1)
        positions = torch.cat([own.unsqueeze(-1), located - 1 - self.n_covariates], -1)
        weights = F.softplus(columns["link_logits"]) * (positions >= 0)
        return Links(positions.clamp(min=0), weights)

    def surprises(self, values: Tensor, observed: Tensor, filters: Tensor) -> Tensor:
        """The last errors of each row's autoregression, newest first: (..., max_lag)."""
        count = self.max_lag + filters.shape[-1]
        centred = last_steps(values - masked_mean(values, observed), count).flip(-1)
        mask = last_steps(observed, count).flip(-1)
        errors, complete = centred[..., : self.max_lag], mask[..., : self.max_lag]
        for lag, weight in enumerate(filters.split(1, -1), 1):
            errors = errors - weight * centred[..., lag : lag + self.max_lag]
            complete = complete * mask[..., lag : lag + self.max_lag].where(weight.abs() > 0.1, 1)
        return errors * complete

    def forward(self, window: Window, past: Past | None, columns: Columns) -> tuple[Tokens, Tensor]:
        """The attention's links, and the moves that leaders have announced."""
        located = self.locate(columns)
        own = self.surprises(window.values, window.observed, columns["filters"]) * window.scale
        links = self.links(located, columns) if self.is_linked else None
        return Tokens(columns.variates, links), self.announced(own, past, located, columns)

    def announced(
        self, surprises: Tensor, past: Past | None, located: Tensor, columns: Columns
    ) -> Tensor:
        """(batch, variates, steps), from the variates' ``surprises`` in their own units."""
        if past is not None:
            observed, filters = (~past.scores.isnan()).float(), self.covariate_filters[past.numbers]
            others = self.surprises(past.scores.nan_to_num(), observed, filters)
            variates = self.n_covariates + torch.arange(surprises.shape[1], device=located.device)
            surprises = torch.cat([others.to(surprises), surprises], 1)
            # From each leader's number to its row here.
            numbers = 1 + torch.cat([past.numbers, variates])
            rows = numbers.new_zeros(1 + self.n_covariates + len(variates))
            located = rows.scatter(0, numbers, torch.ones_like(numbers).cumsum(0))[located]
        gains = columns["leader_gains"].to(surprises)
        theirs = Links(located, gains).pick(F.pad(surprises, (0, 0, 1, 0)))
        ahead = torch.arange(1, self.max_lag + 1, device=surprises.device)
        ages = (columns["lags"].unsqueeze(-1) - ahead).expand_as(theirs)
        shocks = (theirs.gather(-1, ages.clamp(min=0)) * (ages >= 0) * gains.unsqueeze(-1)).sum(-2)
        delays = (ahead.unsqueeze(-1) - ahead).flatten()
        responses = take_steps(columns["responses"], delays.clamp(min=0)) * (delays >= 0)
        moves = (responses.unflatten(-1, (self.max_lag, -1)) * shocks.unsqueeze(-2)).sum(-1)
        persistence = columns["filters"].sum(-1, keepdim=True).clamp(0, 1)
        within = self.steps.clamp(max=self.max_lag)
        return take_steps(moves, within - 1) * persistence ** (self.steps - within)


class NoLeaders(nn.Module):
    def forward(self, window: Window, past: None, columns: Columns) -> tuple[Tokens, Tensor]:
        return Tokens(columns.variates), window.scale.new_zeros(1, 1, 1)
