import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from darts.utils.likelihood_models import PoissonLikelihood
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Callback
from synthetic import ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.nn.hedge import Hedge, pulled
from freeformer_forecast.nn.outputs import Gaussian, Output, Quantiles
from freeformer_forecast.training.hedging import FIRST_TRUST, HedgeSearch
from freeformer_forecast.training.windows import Batch

SHARES = st.floats(0, 1)


def random_network(**options):
    torch.manual_seed(0)
    network = FreEformer(3, 24, 48, **options).eval()
    with torch.no_grad():
        for name, weight in [*network.named_parameters(), *network.start.named_buffers()]:
            if not name.startswith("norm."):
                weight.normal_(std=0.2)
    return network


def forecast(network, hedge, *inputs):
    network.hedge = hedge
    return network(*inputs).detach()


@given(SHARES, SHARES)
def test_a_hedge_blends_the_start_the_forecast_and_that_of_the_window_upside_down(trust, asymmetry):
    network, window = random_network(), torch.randn(4, 24, 3)
    window[0, 3:9, 1] = torch.nan
    upright, mirrored = (sign * forecast(network, Hedge(), sign * window) for sign in (1, -1))
    trusted = (upright + mirrored) / 2 + asymmetry * (upright - mirrored) / 2
    expected = trust * trusted + (1 - trust) * network.starting_forecast(window)
    hedged = forecast(network, Hedge(trust, asymmetry), window)
    torch.testing.assert_close(hedged, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("output", [Output(), Gaussian(), Quantiles([0.1, 0.5, 0.9])])
@pytest.mark.parametrize("n_covariates", [0, 2])
@given(trust=SHARES, asymmetry=SHARES, pull=SHARES)
def test_a_validation_scores_each_hedge_as_if_the_network_had_it(
    output, n_covariates, trust, asymmetry, pull
):
    counts = {"n_past_covariates": n_covariates, "n_future_covariates": n_covariates}
    network = random_network(cycles=Cycles("days", 1, (1 / 7,)), output=output, **counts)
    known = (torch.randn(4, 24, 2), torch.randn(4, 72, 2)) if n_covariates else ()
    batch = Batch(torch.randn(4, 24, 3), *known, position=torch.arange(4.0))
    pull *= output.n_parameters == 1
    batch.past_target[0, -9:] = 0
    network.hedge, scored = Hedge(trust, asymmetry, pull), []
    search = HedgeSearch(network, 10)
    own = search.validate(batch, lambda parameters: scored.append(parameters) or parameters.sum())
    hedges = [network.hedge, *dict.fromkeys(search.options)]
    for hedge, parameters in zip(hedges, [own, *scored], strict=True):
        network.hedge = hedge
        expected = network.parameters_of(*batch.inputs)
        torch.testing.assert_close(parameters, expected, atol=1e-4, rtol=1e-4)


def test_the_start_gives_a_flat_window_no_cycles():
    network, window = random_network(cycles=Cycles("days", 1, (1 / 7,))), torch.randn(1, 24, 3)
    window[..., 0], history = 5.0, torch.ones(1, 3, 2)
    start = network.starting_forecast(window, None, torch.ones(1), history)[0]
    assert (start[:, 0] == 5).all()
    assert (start - network.starting_forecast(window, history=history)[0])[:, 1:].all()


@given(st.integers(24, 71))
def test_a_hedged_step_sees_no_later_covariate(first_changed):
    network, window = random_network(n_future_covariates=2), torch.randn(4, 24, 3)
    network.future.drift.share.fill_(0.5)
    known = torch.randn(4, 72, 2)
    changed = known + (torch.arange(72) >= first_changed)[:, None]
    before, after = (forecast(network, Hedge(0.4, 0), window, None, x) for x in (known, changed))
    assert (before != after).any(-1).any(0).nonzero().min() == first_changed - 24


@pytest.mark.parametrize(("stretches", "moves"), [(4, False), (40_000, True)])
def test_a_small_gain_moves_the_hedge_only_on_much_data(stretches, moves):
    network = random_network()
    network.hedge = Hedge(FIRST_TRUST, 0)
    search, batch = HedgeSearch(network, stretches), Batch(torch.randn(4, 24, 3))
    losses = iter(1 - 0.005 * sum(hedge[:2]) for hedge in dict.fromkeys(search.options))
    search.validate(batch, lambda _: torch.tensor(next(losses)))
    search.choose_next(lambda totals: totals)
    assert search.next == (Hedge() if moves else network.hedge)


@given(st.integers(1, 12), st.floats(-1e6, 1e6), SHARES)
def test_a_pull_keeps_the_order_of_forecasts_and_moves_only_those_near_a_repeated_value(
    run, level, pull
):
    past = level + torch.arange(12.0, dtype=torch.float64).clamp(max=12 - run)
    moves = torch.linspace(-4, 4, 801, dtype=torch.float64)
    result = pulled(past[-1] + moves, past, torch.tensor(2.0), pull) - past[-1]
    reach = pull * ((run - 1) / 12) ** 0.5
    assert (result[moves.abs() < reach - 1e-6] == 0).all() and result.diff().min() >= 0
    assert result.diff().max() < 0.0151
    far = moves.abs() >= 3 * reach
    torch.testing.assert_close(result[far], moves[far])


def test_a_window_that_ends_in_a_gap_is_not_pulled():
    network, window = random_network(), torch.randn(1, 24, 3)
    window[0, -9:], window[0, -4:] = 0, torch.nan
    assert torch.equal(*(forecast(network, Hedge(pull=pull), window) for pull in (0, 1)))


def solar(days):
    frame = waves(24 * days, "a", period=24, noise=0).sub(10).clip(lower=1e-9).round(6)
    return frame * np.random.default_rng(0).uniform(0.5, 1, frame.shape)


def test_nights_are_forecast_as_exactly_zero_and_exported_so(tmp_path):
    frame = solar(100)[:-2]
    trained = FreEformerModel(48, 24, random_state=0).fit(ts(frame), verbose=False)
    expected, is_night = trained.predict(24).values(), frame.values[-24:] == 0
    assert (expected[is_night] == 0).all() and expected.max() > 0.6

    trained.to_onnx(tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    last_time = np.array([frame.index[-1].timestamp()], np.int64)
    exported = session.run(None, {"past_target": frame.values[None], "last_time": last_time})
    np.testing.assert_allclose(exported[0][0], expected, atol=1e-4)


def test_a_meter_that_rests_at_night_is_not_held_back():
    trained = FreEformerModel(168, 24, random_state=0).fit(ts(solar(100).cumsum()), verbose=False)
    assert trained.network.hedge.pull == 0


def walk(rows, drift=0.0):
    steps = np.random.default_rng(0).normal(drift, 1, (rows, 3))
    return ts(pd.DataFrame(steps.cumsum(0), columns=list("abc")))


def test_a_random_walk_is_hedged_and_the_hedge_is_saved_exported_and_explained(tmp_path):
    series = walk(900)
    trained = FreEformerModel(24, 48, random_state=0).fit(series, verbose=False)
    assert trained.network.hedge.trust <= FIRST_TRUST and trained.network.hedge.asymmetry == 0
    expected = trained.predict(48).values()
    trained.save(tmp_path / "model.pt")
    for copy in (FreEformerModel.load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(trained))):
        np.testing.assert_array_equal(copy.predict(48).values(), expected)

    trained.to_onnx(tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    exported = session.run(None, {"past_target": series.values()[None]})[0][0]
    np.testing.assert_allclose(exported, expected, atol=1e-3)

    hedged = trained.explain_attention().matrices
    trained.network.hedge = Hedge()
    assert all(
        matrix.equals(hedged[key]) for key, matrix in trained.explain_attention().matrices.items()
    )


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
@pytest.mark.parametrize("has_covariates", [False, True])
def test_a_hedge_is_chosen_at_any_precision(precision, has_covariates):
    series, options = walk(400), {"precision": precision, "limit_train_batches": 2}
    trained = FreEformerModel(8, 48, random_state=0, pl_trainer_kwargs=options)
    known = ts(pd.DataFrame({"time": np.arange(448.0)})) if has_covariates else None
    forecast = trained.fit(series, future_covariates=known, verbose=False).predict(48).values()
    assert trained.network.hedge.asymmetry == 0
    assert np.abs(forecast[0] - series.values()[-1]).max() < 2


def test_a_steady_drift_earns_its_asymmetry():
    trained = FreEformerModel(8, 48, random_state=0).fit(walk(2_000, 0.3), verbose=False)
    assert trained.network.hedge.asymmetry == 1


class Watch(Callback):
    def __init__(self):
        self.hedges = set()

    def on_before_backward(self, trainer, module, loss):
        self.hedges.add(module.network.hedge)


def test_a_search_trains_without_the_hedge_and_a_given_length_trains_with_it():
    series, watch = walk(600), Watch()
    trained = FreEformerModel(24, 48, random_state=0, pl_trainer_kwargs={"callbacks": [watch]})
    hedge = trained.fit(series, verbose=False).network.hedge
    assert watch.hedges == {Hedge()} != {hedge}
    watch.hedges.clear()
    trained.fit(series, epochs=1, verbose=False)
    assert watch.hedges == {hedge} == {trained.network.hedge}


def test_counts_are_not_hedged_toward_their_median():
    counts = ts(pd.DataFrame({"y": np.random.default_rng(0).poisson(0.3, 300)}, dtype=float))
    trained = FreEformerModel(12, 4, likelihood=PoissonLikelihood(), random_state=0)
    assert trained.fit(counts, verbose=False).network.hedge == Hedge()


def test_a_fit_that_never_validates_has_no_hedge():
    options = {"pl_trainer_kwargs": {"limit_val_batches": 0, "limit_train_batches": 1}}
    trained = FreEformerModel(24, 48, **options).fit(walk(600), verbose=False)
    assert trained.network.hedge == Hedge()


def test_a_run_that_dies_resumes_with_its_hedge(monkeypatch):
    def die(self, trainer, *_):
        if trainer.current_epoch == 2:
            raise MemoryError

    series, place = ts(waves(700)), {"model_name": "run", "work_dir": "runs"}
    options = {"save_checkpoints": True, "pl_trainer_kwargs": {"callbacks": [Callback()]}}
    with monkeypatch.context() as dying, pytest.raises(MemoryError):
        dying.setattr(Callback, "on_train_batch_end", die)
        FreEformerModel(48, 48, random_state=0, **options, **place).fit(series, verbose=False)
    resumed = FreEformerModel.load_from_checkpoint(best=False, **place)
    assert resumed.network.hedge.asymmetry == 0
    assert resumed.fit(series, verbose=False).network.hedge.asymmetry == 0
