"""Every released format still opens, forecasts and trains on. Never rewrite these files."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sktime.base
import torch
from darts.models.forecasting.torch_forecasting_model import TorchForecastingModel
from saved_models.cases import HERE
from synthetic import assert_same, ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.legacy import LAST_FORMAT

FOLDERS = sorted(HERE.glob("format_*"))
OLD = FOLDERS[:LAST_FORMAT]
PARAMETERS = {"predict_likelihood_parameters": True}


def each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def data_of(model):
    return model.training_series, model.past_covariate_series, model.future_covariate_series


@each(FOLDERS)
def test_a_saved_model_gives_the_forecast_that_it_gave(folder):
    for load in (FreEformerModel.load, TorchForecastingModel.load):
        forecast = load(str(folder / "darts.pt")).predict(2, **PARAMETERS)
        assert_same(forecast.values(), np.loadtxt(folder / "darts.txt"), 1e-4)
    forecaster = sktime.base.load(folder / "sktime.zip")
    assert_same(forecaster.predict(4), np.loadtxt(folder / "sktime.txt"), 1e-4)


@each(FOLDERS)
def test_saved_weights_load_into_a_new_model_and_train_further(folder):
    saved = FreEformerModel.load(folder / "darts.pt")
    other = saved.untrained_model()
    other.load_weights(folder / "darts.pt")
    before = other.predict(2, *data_of(saved), **PARAMETERS)
    assert_same(before.values(), np.loadtxt(folder / "darts.txt"), 1e-4)
    # A new model keeps its weights unless others clearly gain, so it is given an epoch.
    epochs = int(folder not in OLD)
    after = other.fit(*data_of(saved), epochs=epochs, verbose=False).predict(2, **PARAMETERS)
    assert after != before and np.isfinite(after.values()).all()
    assert type(other.network) is type(saved.network)
    other.save("again.pt")
    assert FreEformerModel.load("again.pt").predict(2, **PARAMETERS) == after


@each(FOLDERS)
def test_a_saved_forecaster_updates_and_saves_again(folder):
    forecaster = sktime.base.load(folder / "sktime.zip")
    before = copy.deepcopy(forecaster.model_.network.state_dict())
    zone = {"tz": "Europe/Berlin"}
    y, X = waves(130, "ab").tz_localize(**zone), waves(134, "pf", seed=1).tz_localize(**zone)
    forecaster.update(y[100:], (X > 10.5).astype({"f": "category"})[100:])
    after = forecaster.model_.network.state_dict()
    assert any(not torch.allclose(after[name], before[name], equal_nan=True) for name in before)
    forecaster.save("again")
    assert sktime.base.load("again").predict(4).equals(forecaster.predict(4))
    assert forecaster.predict(4).index[-1] == X.index[133]


@each(OLD[4:])
def test_a_saved_model_keeps_its_hedge(folder):
    saved = FreEformerModel.load(folder / "hedged.pt")
    assert max(saved.network.hedge[:2]) < 1
    assert_same(saved.predict(48).values(), np.loadtxt(folder / "hedged.txt"), 1e-4)


def test_a_saved_model_keeps_its_covariates_effects_and_drift():
    saved = FreEformerModel.load(OLD[-1] / "driven.pt")
    assert_same(saved.predict(2).values()[:, 0], np.loadtxt(OLD[-1] / "driven.txt"), 1e-4)


def test_training_on_learns_new_data_and_can_leave_layers_frozen():
    saved = FreEformerModel.load(OLD[-1] / "hedged.pt")
    tuned = saved.untrained_model().set_params(enable_finetuning={"unfreeze": ["network.head.*"]})
    tuned.load_weights(OLD[-1] / "hedged.pt")
    y = ts(waves(448, "ab", period=7))

    def error(model):
        return np.abs(model.predict(48, y[:400]).values() - y[400:].values()).mean()

    assert error(tuned.fit(y[:400], verbose=False)) < error(saved)
    weights = saved.network.state_dict()
    moved = {name for name, w in tuned.network.state_dict().items() if not w.equal(weights[name])}
    assert moved == {"head.weight", "head.bias"}


@pytest.mark.parametrize("name", ["network.start.shared", "network._extra_state"])
def test_a_file_that_lacks_a_weight_is_refused(name, monkeypatch):
    class Lacking:
        def __setstate__(self, state):
            self.state = state

    class Reader(pickle.Unpickler):
        def find_class(self, module, kind):
            return Lacking if kind == "FreEformerModel" else super().find_class(module, kind)

    with (OLD[-1] / "pickled.pkl").open("rb") as file:
        state = Reader(file).load().state
    del state["weights"][name]
    with pytest.raises(ValueError, match=f"lacks `{name.removeprefix('network.')}`"):
        FreEformerModel.__new__(FreEformerModel).__setstate__(state)


def test_a_flipped_bit_in_an_old_file_is_refused():
    for name in ("darts.pt", "darts.pt.ckpt"):
        Path(name).write_bytes((OLD[-1] / name).read_bytes())
    content = bytearray(Path("darts.pt").read_bytes())
    content[len(content) // 2] ^= 1
    Path("darts.pt").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        FreEformerModel.load("darts.pt")


def test_an_old_model_still_samples_from_its_likelihood():
    saved = FreEformerModel.load(OLD[-1] / "darts.pt")
    quantiles = saved.predict(2, **PARAMETERS).values().reshape(2, 2, 3)
    samples = saved.predict(2, num_samples=4000, random_state=0).all_values()
    shares = (samples[..., None, :] <= quantiles[..., None]).mean(-1)
    np.testing.assert_allclose(shares, np.broadcast_to([0.1, 0.5, 0.9], shares.shape), atol=0.03)
    rolled = saved.predict(4, num_samples=4000, random_state=0).all_values()
    assert rolled.shape == (4, 2, 4000)
    np.testing.assert_allclose((rolled[:2] <= quantiles[..., 2:]).mean(-1), 0.9, atol=0.03)


def test_an_old_model_still_samples_by_dropout_and_matches_columns_by_name():
    saved = FreEformerModel.load(OLD[-1] / "hedged.pt")
    assert saved.predict(50, num_samples=5, mc_dropout=True).all_values().std(-1).mean() > 1e-4
    swapped = saved.predict(50, saved.training_series[["b", "a"]])
    assert_same(swapped.values()[:, ::-1], saved.predict(50).values())


def test_a_search_for_the_rate_leaves_an_old_model_as_it_was():
    saved = FreEformerModel.load(OLD[-1] / "hedged.pt")
    before = saved.predict(4)
    assert len(saved.lr_find(saved.training_series, num_training=5).results["loss"]) > 1
    assert saved.predict(4) == before


def test_an_old_model_still_explains_its_attention():
    report = FreEformerModel.load(OLD[-1] / "hedged.pt").explain_attention()
    assert {kind for *_, kind in report.matrices} == {"softmax", "learned", "combined"}
    assert len(report.matrices) == 6 and report.leaders.empty
    np.testing.assert_allclose(report.matrices["real", 0, "combined"].sum(axis=1), 1, atol=1e-5)


def test_a_new_feature_of_an_old_model_says_to_fit_again():
    model = FreEformerModel.load(OLD[-1] / "hedged.pt")
    forecaster = sktime.base.load(OLD[-1] / "sktime.zip")
    for ask in (
        model.summary,
        lambda: model.explain_forecast(2),
        lambda: model.predict(2, num_samples=5),
        lambda: model.predict(2, model.training_series["a"]),
        forecaster.summary,
        lambda: forecaster.predict_interval([1, 2]),
    ):
        with pytest.raises(ValueError, match="Fit it again"):
            ask()
    assert forecaster.fit(pd.Series(np.arange(30.0))).summary().horizon == 2
