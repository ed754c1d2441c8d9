"""A GPU against the CPU. With a GPU present, most of the other tests train on it too."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from darts.utils import likelihood_models as likelihoods
from processes import run_python
from pytorch_lightning import Callback, Trainer
from synthetic import assert_same, events, fitted, forecaster, model, ts, waves
from torch import nn

from freeformer_forecast import PAPER, FreEformerModel, enhance_attention
from freeformer_forecast.nn import attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

ON_CPU = {"pl_trainer_kwargs": {"accelerator": "cpu"}}


def gpu_trainer():
    return Trainer(accelerator="gpu", devices=1, logger=False, enable_progress_bar=False)


def messy():
    """Gaps, a flat stretch, a huge level and every kind of covariate."""
    y, flag = events(400)
    frame = waves(400).assign(y=y["y"] + 1e6)
    frame.iloc[50:90, 0], frame.iloc[120:160, 1], frame.iloc[-9::4, 2] = np.nan, 10.0, np.nan
    static = waves(4, "s").reset_index(drop=True)
    known = {"future_covariates": ts(events(450)[1]), "past_covariates": ts(flag)}
    return ts(frame, static_covariates=static), known


def test_both_estimators_train_on_the_gpu_and_end_on_the_cpu():
    for trained in (fitted(), forecaster().fit(waves()).model_):
        assert trained.trainer.strategy.root_device.type == "cuda"
        assert all(weight.is_cpu for weight in trained.network.state_dict().values())


@pytest.mark.parametrize("options", [{}, PAPER | {"n_epochs": 1}], ids=["default", "paper"])
def test_without_dropout_it_trains_to_the_cpus_forecast(options):
    series, known = messy()
    pair = [model(**options | {"dropout": 0} | place) for place in ({}, ON_CPU)]
    assert_same(*(one.fit(series, **known, verbose=False).predict(6) for one in pair), 0.01)


@pytest.mark.parametrize("width", [3, 300])
def test_a_seed_gives_the_same_model_twice(width):
    frame = waves(500, [f"c{number}" for number in range(width)], period=150)
    frame = frame.mask(frame % 1 < 0.3)
    first, second = (fitted(frame, 48, 48, d_model=32).predict(48) for _ in range(2))
    assert_same(first, second)


def test_a_seed_repeats_on_the_fused_attention_if_lightning_is_told_to(monkeypatch):
    monkeypatch.setattr(attention, "MAX_UNFUSED_WEIGHTS", 0)
    frame = waves(200, [f"c{number}" for number in range(300)]).mask(lambda x: x % 1 < 0.05)
    try:
        pair = [fitted(frame, pl_trainer_kwargs={"deterministic": True}) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(*(one.predict(6) for one in pair))


@pytest.mark.parametrize("likelihood", [None, likelihoods.QuantileRegression([0.1, 0.5, 0.9])])
def test_it_forecasts_as_the_cpu_does(likelihood):
    series, known = messy()
    trained = model(likelihood=likelihood).fit(series, **known, verbose=False)
    n = 15 if likelihood is None else 6
    options = {"series": series[:380], "predict_likelihood_parameters": likelihood is not None}
    on_cpu = trained.predict(n, **options, **known)
    assert_same(trained.predict(n, trainer=gpu_trainer(), **options, **known), on_cpu, 1e-4)
    assert trained.predict(n, **options, **known) == on_cpu


def test_a_large_backtest_takes_the_gpu_and_equals_single_forecasts():
    frame = waves(1_400, [f"c{number}" for number in range(200)])
    trained, devices = fitted(frame[:200]), set()
    mixer = trained.network.mixer
    mixer.register_forward_pre_hook(lambda _, inputs: devices.add(inputs[0].device.type))
    forecasts = trained.historical_forecasts(
        ts(frame), forecast_horizon=6, retrain=False, last_points_only=False
    )
    assert devices == {"cuda"}
    assert_same(forecasts[-1], trained.predict(6, ts(frame[:-6])), 1e-4)


def test_large_and_small_forecasts_from_threads_equal_those_from_one():
    trained = fitted(pl_trainer_kwargs={"precision": "bf16-mixed", "devices": [0]})
    series = ts(waves(3_000))
    options = {"forecast_horizon": 6, "retrain": False}
    calls = [lambda: trained.historical_forecasts(series, **options), lambda: trained.predict(6)]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: call(), 20 * calls)) == 20 * expected
    assert_same(expected[0][-1], trained.predict(6, series[:-6])[-1], 1e-4)


def test_many_samples_repeat_with_their_seed():
    trained = fitted(likelihood=likelihoods.GaussianLikelihood())
    options = {"series": [ts(waves())] * 9, "num_samples": 500, "mc_dropout": True}
    first, second = (trained.predict(9, random_state=1, **options) for _ in range(2))
    assert first == second and first[0].all_values().std(-1).min() > 0


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("likelihood", [None, likelihoods.GaussianLikelihood()])
def test_mixed_precision_learns_as_well(precision, likelihood):
    series, known = messy()
    errors = []
    for setting in ({"precision": precision}, {}):
        options = {"likelihood": likelihood, "n_epochs": 20, "pl_trainer_kwargs": setting}
        trained = model(**options).fit(series, **known, verbose=False)
        values = trained.forecast_values(6, [series[:300]], **{k: [x] for k, x in known.items()})
        errors.append(np.abs(values[0, ..., 0] - series.values()[300:306]).mean())
    assert errors[0] < errors[1] + 0.05


def test_its_files_open_and_train_where_there_is_no_gpu(monkeypatch):
    trained = fitted(save_checkpoints=True, model_name="run", work_dir="runs")
    trained.save("model.pt")
    Path("model.pkl").write_bytes(pickle.dumps(forecaster().fit(waves())))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = """
import pathlib, pickle, torch
from freeformer_forecast import FreEformerModel as Model
assert not torch.cuda.is_available()
saved = Model.load("model.pt")
torch.save(torch.tensor(saved.predict(6).all_values()), "forecast.pt")
saved.fit(saved.training_series, epochs=1)
Model.load_from_checkpoint("run", "runs", best=False).fit(saved.training_series).predict(6)
pickle.loads(pathlib.Path("model.pkl").read_bytes()).predict(3)
"""
    run_python("-c", program)
    assert_same(torch.load("forecast.pt").numpy(), trained.predict(6))


def test_a_checkpoint_opens_on_the_cpu():
    trained = fitted(save_checkpoints=True, model_name="run", work_dir="runs")
    loaded = FreEformerModel.load_from_checkpoint("run", "runs", best=False)
    assert_same(loaded.predict(6, ts(waves())), trained.predict(6), 0.05)
    assert loaded.network.head.weight.is_cpu


def test_load_best_ends_on_the_cpu():
    trained = fitted(save_checkpoints=True, fit={"val_series": ts(waves()), "load_best": True})
    assert trained.network.head.weight.is_cpu and len(trained.predict(6)) == 6


def test_a_network_that_the_user_moved_still_does_everything():
    series, known = messy()
    trained = model().fit(series, **known, verbose=False)
    expected = trained.predict(6)
    trained.network.cuda()
    assert_same(trained.predict(6), expected, 1e-4)
    trained.explain_attention()
    trained.to_onnx("model.onnx")
    assert_same(pickle.loads(pickle.dumps(trained)).predict(6), expected)
    assert trained.network.head.weight.is_cuda
    assert trained.fit(series, **known, verbose=False).predict(6) != expected


class Fails(Callback):
    def on_predict_batch_end(self, *_):
        raise RuntimeError("stop")


def test_a_failed_forecast_on_the_gpu_leaves_the_model_usable():
    trained, trainer = fitted(), gpu_trainer()
    expected = trained.predict(6)
    trainer.callbacks.append(Fails())
    with pytest.raises(RuntimeError, match="stop"):
        trained.predict(6, trainer=trainer)
    assert trained.predict(6) == expected


def test_a_fit_gives_its_gpu_memory_back():
    fitted(d_model=256)
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    kept = [fitted(d_model=256) for _ in range(4)]
    assert torch.cuda.memory_allocated() - allocated < 2**20 and kept
    assert torch.cuda.memory_reserved() - reserved < 2**25


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_enhanced_attention_in_a_network_on_the_gpu(dtype):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True).to("cuda", dtype)
    tokens, padding = torch.randn(3, 6, 16), torch.arange(6) >= torch.tensor([[6], [4], [2]])
    enhance_attention(layer, tokens.to("cuda", dtype))
    expected = copy.deepcopy(layer).to("cpu", torch.float32)(tokens, None, padding)
    found = layer(tokens.to("cuda", dtype), None, padding.cuda())
    torch.testing.assert_close(found.cpu().float(), expected, rtol=0, atol=0.02)
