import copy
import io
import pickle
import resource
import signal
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

import joblib
import numpy as np
import pytest
import sktime.base
import torch
from darts.models.forecasting.torch_forecasting_model import TorchForecastingModel
from darts.utils.likelihood_models import QuantileRegression
from synthetic import assert_same, fitted, forecaster, model, ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.darts import formats, saving

OPTIONS = {"loss_fn": torch.nn.HuberLoss(delta=0.3), "basis": np.tril(np.ones((24, 24)))}
FUTURE = ts(1e9 + waves(230, "fg", seed=1))


@pytest.fixture(scope="module")
def trained():
    return fitted(fit={"future_covariates": FUTURE}, **OPTIONS)


def saved_and_loaded(original, path="model.pt", load=FreEformerModel.load):
    original.save(path)
    return load(path)


def through_joblib(original):
    buffer = io.BytesIO()
    joblib.dump(original, buffer)
    buffer.seek(0)
    return joblib.load(buffer)


@pytest.mark.parametrize(
    "carry",
    [
        copy.deepcopy,
        through_joblib,
        lambda original: pickle.loads(pickle.dumps(original)),
        lambda original: saved_and_loaded(saved_and_loaded(original), Path("again.pt")),
        lambda original: saved_and_loaded(original, load=TorchForecastingModel.load),
        lambda original: saved_and_loaded(
            saved_and_loaded(original, load=TorchForecastingModel.load)
        ),
    ],
)
def test_a_copy_forecasts_and_trains_on_as_the_original_would(trained, carry):
    copied, reordered = carry(trained), ts(waves()[["b", "c", "a"]])
    assert copied.predict(9, reordered) == trained.predict(9, reordered)
    assert copied.model.train_criterion.delta == 0.3
    reference = fitted(fit={"future_covariates": FUTURE}, **OPTIONS)
    for one in (copied, reference):
        one.fit(ts(waves(seed=2)), future_covariates=FUTURE, verbose=False)
    assert copied.predict(9) == reference.predict(9)


def test_a_clean_save_drops_the_data_and_still_trains():
    original = fitted(likelihood=QuantileRegression([0.1, 0.5, 0.9]))
    original.save("clean.pt", clean=True)
    loaded = FreEformerModel.load("clean.pt")
    assert loaded.training_series is None and original.training_series is not None
    options = {"series": ts(waves()), "predict_likelihood_parameters": True}
    assert loaded.predict(6, **options) == original.predict(6, **options)
    assert loaded.fit(ts(waves()), verbose=False).epochs_trained == 1
    assert sorted(path.name for path in Path().iterdir()) == ["clean.pt", "clean.pt.ckpt"]


def test_a_likelihood_loads_safely_if_python_pickles_enums_by_name(monkeypatch):
    monkeypatch.setattr(Enum, "__reduce_ex__", lambda one, _: (getattr, (type(one), one.name)))
    original = model(likelihood=QuantileRegression([0.1, 0.5, 0.9]))
    original.save("model.pt")
    assert FreEformerModel.load("model.pt").likelihood == original.likelihood


def test_loaded_weights_bring_their_columns_and_cycles(trained):
    trained.save("model.pt")
    other = model(**OPTIONS)
    other.load_weights(Path("model.pt"))
    reordered = ts(waves()[["b", "c", "a"]])
    assert other.predict(6, reordered, future_covariates=FUTURE) == trained.predict(6, reordered)


def test_an_unfitted_model_can_be_saved():
    assert saved_and_loaded(model()).fit(ts(waves()), verbose=False).predict(3) == fitted().predict(
        3
    )


class Stranger:
    pass


def test_the_restricted_loader_stays_on():
    original = fitted()
    original.note = Stranger()
    with pytest.raises(RuntimeError, match="not allow-listed"):
        saved_and_loaded(original)


@pytest.mark.parametrize("name", ["model.pt", "model.pt.ckpt"])
def test_a_truncated_or_missing_half_is_named(trained, name):
    trained.save("model.pt")
    Path(name).write_bytes(Path(name).read_bytes()[:5000])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        FreEformerModel.load("model.pt")
    Path(name).unlink()
    with pytest.raises(ValueError, match=f"{name} is missing"):
        FreEformerModel.load("model.pt")


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def files_here():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_a_full_disk_leaves_the_earlier_files(trained):
    for estimator in (trained, forecaster().fit(waves())):
        estimator.save("model")
        before = files_here()
        with pytest.raises(OSError), full_disk():
            estimator.save("model")
        assert files_here() == before


def test_ctrl_c_between_the_two_files_leaves_the_earlier_pair(trained, monkeypatch):
    fitted().save("model.pt")
    before = files_here()
    monkeypatch.setattr(
        FreEformerModel, "_checkpoint", lambda _: signal.default_int_handler(2, None)
    )
    with pytest.raises(KeyboardInterrupt):
        trained.save("model.pt")
    assert files_here() == before


def test_a_newer_format_is_refused(trained, monkeypatch):
    with monkeypatch.context() as newer:
        for writer in (saving, formats):
            newer.setattr(writer, "FORMAT_VERSION", formats.FORMAT_VERSION + 1)
        trained.save("model.pt")
        forecaster().fit(waves()).save("forecaster")
    for load in (lambda: FreEformerModel.load("model.pt"), lambda: sktime.base.load("forecaster")):
        with pytest.raises(ValueError, match="newer freeformer_forecast"):
            load()


def test_the_best_checkpoint_holds_the_weights_that_fit_ends_with(tmp_path):
    place = {"model_name": "run", "work_dir": str(tmp_path)}
    original = fitted(
        fit={"val_series": ts(waves(seed=1)), "load_best": True},
        n_epochs=3,
        save_checkpoints=True,
        **place,
    )
    assert_same(FreEformerModel.load_from_checkpoint(**place).predict(6), original.predict(6))
    other = model()
    other.load_weights_from_checkpoint(**place)
    assert_same(other.predict(6, ts(waves())), original.predict(6))
