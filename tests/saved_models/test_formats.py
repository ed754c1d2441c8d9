"""Every released format still opens, with its forecast. Never rewrite these files."""

from pathlib import Path

import numpy as np
import pytest
import sktime.base
import torch
from darts.utils.likelihood_models import GaussianLikelihood
from synthetic import assert_same, fitted, model, ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.darts.formats import FORMAT_VERSION
from freeformer_forecast.nn.hedge import Hedge


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_saved_model_gives_the_forecast_that_it_gave(version):
    folder = Path(__file__).parent / f"format_{version}"
    darts = FreEformerModel.load(folder / "darts.pt")
    forecast = darts.predict(2, predict_likelihood_parameters=True)
    assert_same(forecast.values(), np.loadtxt(folder / "darts.txt"), 1e-4)
    forecaster = sktime.base.load(folder / "sktime.zip")
    assert_same(forecaster.predict(4), np.loadtxt(folder / "sktime.txt"), 1e-4)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_saved_weights_load_into_a_new_model_and_train_further(version):
    folder = Path(__file__).parent / f"format_{version}"
    saved = FreEformerModel.load(folder / "darts.pt")
    data = saved.training_series, saved.past_covariate_series, saved.future_covariate_series
    other = saved.untrained_model()
    other.load_weights(folder / "darts.pt")
    forecast = other.predict(2, *data, predict_likelihood_parameters=True)
    assert_same(forecast.values(), np.loadtxt(folder / "darts.txt"), 1e-4)
    other.fit(*data, verbose=False)
    assert other.model.network.future.analogues.gate.weight.any()


@pytest.mark.parametrize("version", range(5, FORMAT_VERSION + 1))
def test_a_saved_model_keeps_its_hedge(version):
    folder = Path(__file__).parent / f"format_{version}"
    saved = FreEformerModel.load(folder / "hedged.pt")
    assert max(saved.network.hedge[:2]) < 1
    assert_same(saved.predict(48).values(), np.loadtxt(folder / "hedged.txt"), 1e-4)


@pytest.mark.parametrize("version", range(7, FORMAT_VERSION + 1))
def test_a_saved_model_keeps_its_covariates_effects_and_drift(version):
    folder = Path(__file__).parent / f"format_{version}"
    saved = FreEformerModel.load(folder / "driven.pt")
    assert saved.network.hedge.trust < 1 and saved.network.past.drift.share.any()
    assert_same(saved.predict(2).values()[:, 0], np.loadtxt(folder / "driven.txt"), 1e-4)


def test_a_search_with_covariates_checkpointed_in_format_6_keeps_its_forecast_and_resumes():
    place, series = {"model_name": "run", "work_dir": "runs"}, ts(waves())
    known = {"future_covariates": ts(waves(230, "f"))}
    FreEformerModel(12, 6, save_checkpoints=True, **place).fit(series, verbose=False, **known)
    unhedged = FreEformerModel.load_from_checkpoint(best=False, **place)
    unhedged.network.hedge = Hedge()
    (path,) = Path("runs").rglob("last-*.ckpt")
    checkpoint = torch.load(path, weights_only=False) | {"format_version": 6}
    weights, selection = checkpoint["state_dict"], checkpoint["callbacks"]["WeightSelection"]
    for name in ("start.own", "start.effects", "future.drift.share"):
        del weights[f"network.{name}"]
    weights["network.start.shared"] = torch.eye(12)[:6]
    weights["network._extra_state"] = torch.tensor(Hedge())
    selection["hedges"] = dict.fromkeys(selection["hedges"], tuple(Hedge()))
    del selection["before_refit"][-3:]
    torch.save(checkpoint, path)

    resumed = FreEformerModel.load_from_checkpoint(best=False, **place)
    assert resumed.predict(6, series, **known) == unhedged.predict(6, series, **known)
    resumed.fit(series, epochs=checkpoint["epoch"] + 2, verbose=False, **known)
    assert resumed.trainer.global_step > checkpoint["global_step"]


def test_a_search_checkpointed_in_format_4_keeps_its_forecast_and_resumes():
    place, series = {"model_name": "run", "work_dir": "runs"}, ts(waves())
    FreEformerModel(12, 6, save_checkpoints=True, **place).fit(series, verbose=False)
    unhedged = FreEformerModel.load_from_checkpoint(best=False, **place)
    unhedged.network.hedge = Hedge()
    (path,) = Path("runs").rglob("last-*.ckpt")
    checkpoint = torch.load(path, weights_only=False) | {"format_version": 4}
    for name in ("_extra_state", "start.shared", "start.own"):
        del checkpoint["state_dict"][f"network.{name}"]
    selection = checkpoint["callbacks"]["WeightSelection"]
    selection["search"]["is_mirroring"] = False
    del selection["hedges"]
    torch.save(checkpoint, path)

    resumed = FreEformerModel.load_from_checkpoint(best=False, **place)
    assert resumed.predict(6, series) == unhedged.predict(6, series)
    resumed.fit(series, epochs=checkpoint["epoch"] + 2, verbose=False)
    assert resumed.trainer.global_step > checkpoint["global_step"]


def test_a_search_checkpointed_in_format_5_keeps_its_linear_start_and_resumes():
    place, series = {"model_name": "run", "work_dir": "runs"}, ts(waves())
    FreEformerModel(12, 6, save_checkpoints=True, **place).fit(series, verbose=False)
    (path,) = Path("runs").rglob("last-*.ckpt")
    checkpoint = torch.load(path, weights_only=False) | {"format_version": 5}
    weights = checkpoint["state_dict"]
    del weights["network.start.shared"], weights["network.start.own"]
    del checkpoint["callbacks"]["WeightSelection"]["final_start"]
    weights["network.linear_start"] = torch.eye(12)[:6]
    torch.save(checkpoint, path)

    resumed = FreEformerModel.load_from_checkpoint(best=False, **place)
    window = torch.randn(1, 12, 3)
    assert_same(resumed.network.starting_forecast(window), window[:, :6], 1e-5)
    resumed.fit(series, epochs=checkpoint["epoch"] + 2, verbose=False)
    assert resumed.trainer.global_step > checkpoint["global_step"]


@pytest.mark.parametrize("calendar", [False, True])
def test_a_gaussian_run_checkpointed_in_format_3_keeps_its_forecast_and_resumes(calendar):
    place, series = {"model_name": "run", "work_dir": "runs"}, ts(waves())
    fitted(save_checkpoints=True, likelihood=GaussianLikelihood(), calendar=calendar, **place)
    options = {"n": 6, "series": series, "predict_likelihood_parameters": True}
    expected = FreEformerModel.load_from_checkpoint(best=False, **place).predict(**options)
    (path,) = Path("runs").rglob("last-*.ckpt")
    checkpoint = torch.load(path, weights_only=False) | {"format_version": 3}
    del checkpoint["state_dict"]["network.output.widening"]
    del checkpoint["callbacks"]["WeightSelection"]["before_refit"]
    if calendar:
        del checkpoint["state_dict"]["network.calendar.when_flat"]
        del checkpoint["optimizer_states"][0]["param_groups"][0]["params"][-1]
    torch.save(checkpoint, path)

    resumed = FreEformerModel.load_from_checkpoint(best=False, **place)
    assert resumed.predict(**options) == expected
    resumed.fit(series, epochs=2, verbose=False)
    assert resumed.trainer.global_step == 2 * checkpoint["global_step"]


def test_up_to_format_3_a_flat_window_keeps_its_cycles():
    saved = FreEformerModel.load(Path(__file__).parent / "format_3" / "darts.pt")
    assert saved.network.calendar.strength(torch.zeros(1, 1, 8), None) == 1


def test_a_run_checkpointed_in_format_1_resumes():
    place = {"model_name": "run", "work_dir": "runs"}
    series, known = ts(waves()), {"future_covariates": ts(waves(230, "f"))}
    model(save_checkpoints=True, **place).fit(series, verbose=False, **known)
    # A real one would hold the absolute paths of the machine that wrote it.
    (path,) = Path("runs").rglob("last-*.ckpt")
    checkpoint = torch.load(path, weights_only=False)
    weights = checkpoint["state_dict"]
    checkpoint["state_dict"] = {name: weights[name] for name in weights if "analogues" not in name}
    del checkpoint["format_version"], checkpoint["callbacks"]["WeightSelection"]["search"]
    del checkpoint["optimizer_states"][0]["param_groups"][0]["params"][-4:]
    torch.save(checkpoint, path)

    resumed = FreEformerModel.load_from_checkpoint(best=False, **place)
    assert not resumed.model.network.future.analogues.gate.weight.any()
    resumed.fit(series, epochs=2, verbose=False, **known)
    assert resumed.trainer.global_step == 2 * checkpoint["global_step"]
    assert resumed.model.network.future.analogues.gate.weight.any()
