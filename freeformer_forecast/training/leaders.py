"""Find each variate's leaders from the lagged correlations of their surprises.

Each column is whitened by its own autoregression first (Box and Jenkins' prewhitening). Otherwise
any two smooth series would seem to lead each other.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.leaders import Leaders
from freeformer_forecast.nn.products import linear
from freeformer_forecast.training.cycles import moving_mean, tamed
from freeformer_forecast.training.windows import Array, Windows

MAX_ROWS = 2**14
MAX_MULTIPLICATIONS = 2**37
CELLS_PER_BLOCK = 2**20


def _whitened(values: Array, windows: Windows, lookback: int, order: int) -> tuple[Tensor, ...]:
    """Each column's surprises at unit size (rows, columns), their size, and its autoregression."""
    values = tamed(values)
    centred = values - moving_mean(values, windows, max(lookback, 256))
    size = np.abs(np.nan_to_num(centred)).mean(0).clip(1e-300)
    scaled = torch.from_numpy(centred / size).float()
    runs = F.pad(scaled.T, (order, 0), value=torch.nan).unfold(1, order + 1, 1).flip(-1)
    is_inside = torch.from_numpy(
        np.arange(len(values)) - windows.firsts[windows.row_owners] >= order
    )
    complete = ~runs.isnan().any(-1) & is_inside
    runs = runs.where(complete.unsqueeze(-1), 0)
    sums = (runs.mT @ runs).double()
    ridge = (1e-6 * sums[:, :1, :1] + 1e-9) * torch.eye(order)
    filters = torch.linalg.solve(sums[:, 1:, 1:] + ridge, sums[:, 1:, :1]).float()
    surprises = runs[..., 0] - (runs[..., 1:] @ filters)[..., 0]
    # Clipped, so that two spikes that happen to meet make no leader.
    reach = 5 * surprises.abs().sum(1, keepdim=True) / complete.sum(1, keepdim=True).clamp(min=1)
    surprises = surprises.clamp(-reach, reach)
    spread = surprises.square().mean(1).sqrt().clamp(min=1e-6)
    return surprises.T / spread, spread.double() * torch.from_numpy(size), filters[..., 0]


def _strongest(
    followers: Tensor, sources: Tensor, max_lag: int, own: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Each follower's best sources and their lags, both (followers, count)."""
    scores, places = [], []
    for lag in range(1, max_lag + 1):
        products = linear(followers[lag:].T.contiguous(), sources[:-lag].T).abs_()
        best = products.scatter_(1, own.unsqueeze(1), 0).topk(min(count, sources.shape[1]))
        scores.append(best.values)
        places.append(best.indices * max_lag + lag - 1)
    chosen = torch.cat(places, 1).gather(
        1, torch.cat(scores, 1).topk(min(count, sum(s.shape[1] for s in scores))).indices
    )
    return chosen // max_lag, chosen % max_lag + 1


def _pursue(terms: Tensor, targets: Tensor, least_t: float, count: int) -> tuple[Tensor, Tensor]:
    """Pick from (followers, candidates, rows) one at a time, so that twins fill one slot.

    Returns the picks and their weights, which are 0 where a pick is not significant.
    """
    chosen, picks, misses = terms[:, :0], [], targets.unsqueeze(1)
    for _ in range(count):
        # A robust t-value, since calm and wild spells come to all columns at once.
        t_values = (terms @ misses.mT).abs() / (terms.square() @ misses.square().mT).sqrt().clamp(
            min=1e-3
        )
        best, pick = t_values.max(1, keepdim=True)
        picks.append(pick[:, 0])
        term = terms.gather(1, pick.expand(-1, -1, terms.shape[-1])) * (best > least_t)
        chosen = torch.cat([chosen, term], 1)
        gram = chosen @ chosen.mT + torch.eye(len(picks), dtype=terms.dtype)
        weights = torch.linalg.solve(gram, chosen @ targets.unsqueeze(-1))
        misses = targets.unsqueeze(1) - weights.mT @ chosen
    return torch.cat(picks, 1), weights[..., 0]


def fit_leaders(network: FreEformer, windows: Windows, rest: Array) -> None:
    """``rest`` is the target without its calendar and covariate effects."""
    leaders, table, tuning = network.leaders, network.columns, network.tuning
    assert isinstance(leaders, Leaders)
    if windows.past_covariates is not None:
        scores = network.past(torch.tensor(windows.past_covariates)).numpy()
        rest = np.concatenate(
            [np.where(np.isnan(rest).all(1, keepdims=True), np.nan, scores), rest], 1
        )
    first, n_variates, period = leaders.n_covariates, windows.n_variates, network.periods[0]
    surprises, sizes, filters = _whitened(rest, windows, network.lookback, tuning.whitening_order)
    leaders.covariate_filters.copy_(filters[:first])
    n_sources = surprises.shape[1] if network.is_linked else first
    n_rows = max(
        512, min(MAX_ROWS, MAX_MULTIPLICATIONS // (n_variates * n_sources * leaders.max_lag))
    )
    surprises = surprises[torch.from_numpy(~np.isnan(rest).all(1))][-n_rows:]
    max_lag = min(leaders.max_lag, len(surprises) // 4)
    if not max_lag:
        return
    # One more source, of zeros, is where a follower that is no source finds itself.
    sources = F.pad(surprises[:, :n_sources], (0, 1))
    padded = F.pad(sources.T, (max_lag, 0)).unfold(1, len(sources), 1)
    present = torch.from_numpy(~np.isnan(rest[:, first:]).all(0))
    for block in torch.arange(n_variates)[present].split(CELLS_PER_BLOCK // len(sources) + 1):
        followers = surprises[:, first + block]
        if period > 1:
            # What a variate's own last period tells is no news from a leader.
            earlier = F.pad(followers, (0, 0, period, 0))[:-period]
            followers = followers - earlier * (earlier * followers).sum(0) / earlier.square().sum(
                0
            ).clamp(min=1)
        own = (first + block).clamp(max=n_sources)
        found, lags = _strongest(followers, sources, max_lag, own, 3 * tuning.n_leaders)
        # The best of many chance correlations has a t-value of about this root.
        least_t = (2 * np.log(n_sources * max_lag)) ** 0.5 + tuning.significance / 3
        picks, weights = _pursue(
            padded[found, max_lag - lags], followers.T, least_t, tuning.n_leaders
        )
        found, lags, kept = found.gather(1, picks), lags.gather(1, picks), weights != 0
        shares = weights.square()
        gains = weights * sizes[first + block, None] / sizes[found.clamp(max=len(sizes) - 1)]
        for name, values in (
            ("leaders", (found + 1) * kept),
            ("lags", lags * kept),
            ("leader_gains", gains),
        ):
            table[name][block] = F.pad(values, (0, tuning.n_leaders - found.shape[1])).to(
                table[name]
            )
        # softplus(B) starts at the squared correlations, scaled to sum to the number of links.
        links = tuning.n_leaders * shares / shares.sum(-1, keepdim=True).clamp(min=1e-9)
        table["link_logits"].data[block, 1 : 1 + found.shape[1]] = (
            links.clamp(min=1e-3).expm1().log().to(table["link_logits"])
        )

    leaders.is_leading.copy_(torch.isin(torch.arange(1, first + 1), table["leaders"]).unsqueeze(-1))
    responses = torch.zeros(n_variates, leaders.max_lag + tuning.whitening_order)
    responses[:, tuning.whitening_order] = 1
    for step in range(tuning.whitening_order + 1, responses.shape[1]):
        earlier = responses[:, step - tuning.whitening_order : step].flip(1)
        responses[:, step] = (earlier * filters[first:]).sum(1).clamp(-3, 3)
    table["filters"][present] = filters[first:][present].to(table["filters"])
    table["responses"][present] = responses[present, tuning.whitening_order :].to(
        table["responses"]
    )


def leading_covariates(network: FreEformer) -> Array | None:
    """(1, columns): the past covariates that lead, and the first, so that there is always one."""
    # A network from before format 8 has no leaders, and needs every covariate.
    leaders = getattr(network, "leaders", None)
    if not isinstance(leaders, Leaders) or not leaders.n_covariates:
        return None
    return np.union1d(0, np.flatnonzero(leaders.is_leading.cpu().numpy()))[None]


def neighbourhoods(network: FreEformer) -> Array | None:
    """The variates that a training window of wide data may hold: (variates, size).

    Variates move together, so a few from many windows teach more than all from a few. A row is a
    variate, its leaders, theirs, and so on, filled up at random.
    """
    count, size = network.n_variates, network.tuning.neighbourhood
    if window_width(network) == count:
        return None
    leaders: list[list[int]] = [[] for _ in range(count)]
    if isinstance(network.leaders, Leaders):
        numbers = network.columns["leaders"] - 1 - network.leaders.n_covariates
        leaders = [[one for one in row if one >= 0] for row in numbers.tolist()]
    rng, groups = np.random.default_rng(0), []
    for variate in range(count):
        others, queue = iter(rng.choice(count, size, replace=False).tolist()), [variate]
        group: list[int] = []
        while len(group) < size:
            if (member := queue.pop(0) if queue else next(others)) not in group:
                group.append(member)
                queue += leaders[member]
        groups.append(group)
    return np.array(groups)


def window_width(network: FreEformer) -> int:
    """The variates in a training window. The published network's dense B needs them all."""
    count = network.n_variates
    return min(count, network.tuning.neighbourhood) if network.config.additions else count
