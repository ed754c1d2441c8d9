from functools import partial

import numpy as np
import pytest
import torch
from darts.metrics import mae
from hypothesis import given
from hypothesis import strategies as st
from synthetic import AUTOMATIC, fitted, model, ts, waves
from torch.nn import functional as F
from torchmetrics import R2Score

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.nn.hedge import Hedge
from freeformer_forecast.nn.outputs import Gaussian
from freeformer_forecast.training import plan
from freeformer_forecast.training.subsets import draw_variates, forecast_parameters
from freeformer_forecast.training.windows import Shape, Table, Windows

WIDE = [f"c{number}" for number in range(60)]


def messy_windows(rng):
    """Two series of five variates, with gaps, flat stretches, weights and all covariates."""
    tables = []
    for _ in range(2):
        target = rng.normal(size=(60, 5)) * np.arange(1, 6)
        target[:30, 1], target[20:50, 3], target[::7, 4] = np.nan, 2.0, np.nan
        past, future, weight = rng.normal(size=(60, 2)), rng.normal(size=(60, 3)), target**2
        position, static = np.arange(60.0), rng.normal(size=(5, 2))
        tables.append(Table(target, np.arange(32), past, future, weight, position, static))
    return Windows(tables, Shape(24, 1, 4))


def random_network(n_variates, **options):
    torch.manual_seed(0)
    network = FreEformer(n_variates, 24, 4, d_model=8, n_layers=2, dropout=0, **options)
    with torch.no_grad():
        for weight in (*network.parameters(), network.norm.fallback):
            weight.add_(0.2 * torch.rand_like(weight) - 0.08)
    return network


@given(count=st.integers(2, 40), windows=st.integers(1, 30), data=st.data())
def test_a_batch_draws_distinct_variates_and_all_equally_often(count, windows, data):
    size = data.draw(st.integers(2, count))
    drawn = draw_variates(count, windows, size, np.random.default_rng(0))
    assert [len(set(row)) for row in drawn] == [size] * windows
    assert np.ptp(np.bincount(drawn.ravel(), minlength=count)) <= 1


@given(seed=st.integers(0, 99), size=st.integers(2, 5))
def test_a_subset_holds_those_columns_of_the_whole_windows(seed, size):
    rng = np.random.default_rng(seed)
    windows = messy_windows(rng)
    numbers, variates = np.arange(len(windows)), draw_variates(5, len(windows), size, rng)
    whole, part = windows[numbers], windows[numbers, variates]
    axes = dict.fromkeys(("past_target", "future_target", "sample_weight", "unit"), 2)
    for name, axis in (axes | {"static_covariates": 1, "history": 1}).items():
        rows = zip(getattr(whole, name), variates, strict=True)
        expected = [np.take(row.numpy(), columns, axis - 1) for row, columns in rows]
        np.testing.assert_array_equal(getattr(part, name), expected)
    assert part.future_covariates.equal(whole.future_covariates)


def test_a_subset_of_all_the_variates_gives_the_plain_forecast_and_gradients():
    rng = np.random.default_rng(0)
    windows, cycles = messy_windows(rng), Cycles("days", 1, (1 / 7,))
    widths = {"n_past_covariates": 2, "n_future_covariates": 3, "n_static_covariates": 2}
    network = random_network(
        5, **widths, output_chunk_shift=1, cycles=cycles, learn_gaps=True, output=Gaussian()
    )
    network.start.effects.normal_(std=0.1)
    network.start.own, network.hedge = None, Hedge(0.6)
    numbers = np.arange(len(windows))
    shuffled = rng.permuted(np.tile(np.arange(5), (len(numbers), 1)), axis=1)
    plain = network.parameters_of(*windows[numbers].inputs)
    found = forecast_parameters(network, windows[numbers, shuffled])
    expected = plain.take_along_dim(torch.from_numpy(shuffled)[:, None, :, None], 2)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    weights = list(network.parameters())
    gradients = (torch.autograd.grad(one.square().mean(), weights) for one in (found, plain))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_subset_weighs_the_others_as_much_as_all_the_variates_do():
    network, matrices = random_network(5), []
    learned = network.get_submodule("mixer.encoders.0.blocks.0.attention.learned")
    learned.logits.data = 3 * torch.eye(5) - 1
    learned.register_forward_hook(lambda term, *_: matrices.append(F.softplus(term.logits)))
    windows, first = messy_windows(np.random.default_rng(0)).without_covariates(), np.arange(1)
    forecast_parameters(network, windows[first])
    forecast_parameters(network, windows[first, np.array([[0, 4, 2]])])
    whole, (part,) = matrices
    torch.testing.assert_close(part.diagonal(), whole.diagonal()[:3])
    torch.testing.assert_close(part.sum(1), whole.sum(1)[:3])


def fit_wide(count, **options):
    frame = waves(80, WIDE[:count])
    return fitted(frame, fit={"val_series": ts(frame)}, **AUTOMATIC | options)


class OwnLoss(torch.nn.MSELoss):
    pass


def trained_widths(monkeypatch, call):
    monkeypatch.setattr(plan, "SEARCH_EPOCHS", 1)
    widths, forward = set(), FreEformer.forward

    def watched(network, window, *rest):
        if network.training:
            widths.add(window.shape[2])
        return forward(network, window, *rest)

    monkeypatch.setattr(FreEformer, "forward", watched)
    call()
    return widths


@pytest.mark.parametrize(
    "options",
    [
        {"n_epochs": 1},
        {"batch_size": 4},
        {"additions": False},
        {"loss_fn": OwnLoss()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_users_own_training_sees_every_variate(options, monkeypatch):
    assert trained_widths(monkeypatch, lambda: fit_wide(60, **options)) == {60}


@pytest.mark.parametrize(("count", "width"), [(48, 48), (49, plan.SUBSET_VARIATES)])
def test_only_wide_data_trains_on_subsets(count, width, monkeypatch):
    assert trained_widths(monkeypatch, lambda: fit_wide(count, loss_fn=torch.nn.MSELoss())) == {
        width
    }


def test_the_batch_size_finder_tries_whole_windows(monkeypatch):
    find = partial(model(**AUTOMATIC).scale_batch_size, ts(waves(80, WIDE)), max_trials=2)
    assert trained_widths(monkeypatch, find) == {60}


def test_a_metric_sees_every_variate_and_changes_no_weight(monkeypatch):
    monkeypatch.setattr(plan, "SEARCH_EPOCHS", 2)
    metric = R2Score(multioutput="variance_weighted")
    measured = fit_wide(60, torch_metrics=metric)
    assert 0.8 < measured.trainer.callback_metrics["train_R2Score"] < 1
    assert measured.predict(6) == fit_wide(60).predict(6)


def test_wide_data_learns_which_variate_leads_the_others(monkeypatch):
    monkeypatch.setattr(plan, "SEARCH_EPOCHS", 12)
    leader = np.random.default_rng(0).normal(size=1_503)
    frame = waves(1_500, WIDE[:49], period=1) + leader[:-3, None]
    frame["c0"] = leader[3:]
    trained = fitted(frame[:1_300], 6, 3, d_model=32, **AUTOMATIC)
    options = {"start": frame.index[1_300], "forecast_horizon": 3, "retrain": False}
    # From its own past, no variate can do better than a normal value's mean size, 0.8.
    assert trained.backtest(ts(frame), metric=mae, **options) < 0.7


def test_subsets_learn_wide_data_at_least_as_well_as_whole_windows(monkeypatch):
    monkeypatch.setattr(plan, "SEARCH_EPOCHS", 4)
    # Four noisy steps cannot tell a variate's phase, so it has to be in its own weights.
    frame = waves(400, WIDE, period=24, noise=0.3)
    options = {"start": frame.index[340], "forecast_horizon": 12, "retrain": False}
    subsets, whole = (
        fitted(frame[:340], 4, 12, n_epochs=None, batch_size=size).backtest(
            ts(frame), metric=mae, **options
        )
        for size in (None, plan.TOKENS_PER_BATCH // len(WIDE))
    )
    assert subsets < whole
