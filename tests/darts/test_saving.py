import copy
import io
import json
import pickle
import pickletools
import resource
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import sktime.base
import torch
from darts import TimeSeries
from darts.models import NaiveEnsembleModel, NaiveMean
from darts.models.forecasting.torch_forecasting_model import TorchForecastingModel
from darts.utils.likelihood_models import QuantileRegression
from synthetic import assert_same, ts, waves
from torchmetrics import MeanAbsoluteError

from freeformer_forecast import FreEformerForecaster, FreEformerModel, __version__, version
from freeformer_forecast.darts import formats, saving
from freeformer_forecast.nn import network

OPTIONS = {"loss_fn": torch.nn.HuberLoss(delta=0.3), "basis": np.tril(np.ones((24, 24)))}
FUTURE = ts(1e9 + waves(230, "fg", seed=1))


def model(**options):
    return FreEformerModel(24, 6, **{"random_state": 0} | options)


def quick(**options):
    return model(effort="quick", **options).fit(ts(waves()), verbose=False)


def train():
    return model(**OPTIONS).fit(ts(waves()), future_covariates=FUTURE, verbose=False)


def train_on(one):
    return one.fit(ts(waves(seed=2)), future_covariates=FUTURE, epochs=1, verbose=False).predict(9)


@pytest.fixture(scope="module")
def trained():
    return train()


@pytest.fixture(scope="module")
def after_more_training():
    return train_on(train())


@pytest.fixture(scope="module")
def other():
    return quick()


@pytest.fixture(scope="module")
def forecaster():
    return FreEformerForecaster(24, 6, effort="quick", random_state=0).fit(waves())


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
def test_a_copy_forecasts_and_trains_on_as_the_original_would(trained, after_more_training, carry):
    copied, reordered = carry(trained), ts(waves()[["b", "c", "a"]])
    assert copied.predict(9, reordered) == trained.predict(9, reordered)
    assert copied.predict(9) == trained.predict(9)
    assert copied.summary() == trained.summary()
    assert train_on(copied) == after_more_training


def test_an_ensemble_saves_and_loads_its_member():
    ensemble = NaiveEnsembleModel([model(effort="quick"), NaiveMean()]).fit(ts(waves()))
    loaded = saved_and_loaded(ensemble, "ensemble.pkl", NaiveEnsembleModel.load)
    assert loaded.predict(6) == ensemble.predict(6)


def test_a_file_holds_json_and_no_class_of_numpy_or_pandas():
    series = ts(waves(), static_covariates=pd.Series({"size": 1.0}))
    original = model(effort="quick", time_zone="Europe/Berlin").fit(series, verbose=False)
    original.save("model.pt")
    for name in ("model.pt", "model.pt.ckpt"):
        with zipfile.ZipFile(name) as archive:
            (member,) = (one for one in archive.namelist() if one.endswith("data.pkl"))
            words = [word for _, word, _ in pickletools.genops(archive.read(member))]
        assert not [w for w in words if isinstance(w, str) and w.startswith(("numpy", "pandas"))]
    assert json.loads(original.__getstate__()["json"])["__version__"] == __version__


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3, 23, 2, name="step"),
        pd.date_range("1900", periods=10, freq="QS-FEB", unit="s"),
        pd.date_range("2024", periods=10, freq=pd.offsets.CDay(holidays=["2024-01-03"])),
        pd.date_range("2024", periods=10, freq=pd.offsets.BusinessHour(start="10:00")),
    ],
)
def test_a_stored_series_comes_back_whole(index):
    series = TimeSeries(
        index,
        np.arange(20, dtype="float32").reshape(10, 2),
        components=["a", "b"],
        static_covariates=pd.DataFrame({"size": [1.0, np.nan], "kind": ["x", "y"]}),
        hierarchy={"a": "b"},
        metadata={"$site": (1, None)},
    )
    restored = formats.unpack(formats.pack({"series": series}))["series"]
    assert restored == series and restored.freq == series.freq and restored.dtype == series.dtype


def test_loading_does_not_read_the_starting_weights(trained, monkeypatch):
    trained.save("model.pt")
    monkeypatch.setattr(network, "starting_weights", dict)
    assert FreEformerModel.load("model.pt").predict(6) == trained.predict(6)


def test_a_file_that_lacks_a_weight_is_refused(trained):
    state = formats.unpack(trained.__getstate__())
    del state["weights"]["network.calibration.widening"]
    with pytest.raises(ValueError, match="widening"):
        FreEformerModel.__new__(FreEformerModel).__setstate__(formats.pack(state))


def test_a_clean_save_drops_the_data_and_still_trains():
    original = quick(likelihood=QuantileRegression([0.1, 0.5, 0.9]))
    original.save("clean.pt", clean=True)
    loaded = FreEformerModel.load("clean.pt")
    assert loaded.training_series is None and original.training_series is not None
    options = {"series": ts(waves()), "predict_likelihood_parameters": True}
    assert loaded.predict(6, **options) == original.predict(6, **options)
    assert loaded.fit(ts(waves()), epochs=1, verbose=False).summary().steps
    assert sorted(path.name for path in Path().iterdir()) == ["clean.pt", "clean.pt.ckpt"]


def test_metrics_and_numpy_numbers_among_the_options_load_safely():
    original = quick(torch_metrics=MeanAbsoluteError(), optimizer_kwargs={"lr": np.float64(0.01)})
    assert saved_and_loaded(original).predict(3) == original.predict(3)


def test_a_likelihood_loads_safely_if_python_pickles_enums_by_name(monkeypatch):
    monkeypatch.setattr(Enum, "__reduce_ex__", lambda one, _: (getattr, (type(one), one.name)))
    original = model(likelihood=QuantileRegression([0.1, 0.5, 0.9]))
    original.save("model.pt")
    assert FreEformerModel.load("model.pt").likelihood == original.likelihood


def test_loaded_weights_bring_their_columns_and_cycles_from_the_path_given(trained):
    trained.save("best-model.pt")
    new = model(**OPTIONS | {"effort": "quick"})
    new.load_weights("best-model.pt")
    reordered = ts(waves()[["b", "c", "a"]])
    assert new.predict(6, reordered, future_covariates=FUTURE) == trained.predict(6, reordered)


def test_weights_of_another_form_are_refused_and_change_nothing(trained):
    trained.save("model.pt")
    new = quick(d_model=8)
    before = new.predict(6)
    with pytest.raises(ValueError, match="d_model"):
        new.load_weights("model.pt")
    assert new.predict(6) == before


def test_an_unfitted_model_can_be_saved(other):
    loaded = saved_and_loaded(model(effort="quick"))
    assert loaded.fit(ts(waves()), verbose=False).predict(3) == other.predict(3)


class Stranger:
    pass


def test_the_restricted_loader_stays_on(other):
    original = copy.deepcopy(other)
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


@pytest.mark.parametrize("name", ["model.pt", "model.pt.ckpt", "forecaster.zip"])
def test_a_flipped_bit_anywhere_is_refused(other, forecaster, name):
    other.save("model.pt")
    forecaster.save("forecaster")
    intact, rng = Path(name).read_bytes(), np.random.default_rng(0)
    # The last bytes are the archive's directory and the checksum itself.
    for place in [*rng.integers(len(intact), size=10), *range(0, 40, 8), *range(-120, 0, 3)]:
        damaged = bytearray(intact)
        damaged[place] ^= 1 << rng.integers(8)
        Path(name).write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{name} is truncated or damaged"):
            if name.endswith(".zip"):
                FreEformerForecaster.load_from_path(name)
            else:
                FreEformerModel.load("model.pt")


def test_a_flipped_bit_in_a_pickle_is_refused(other):
    damaged = bytearray(pickle.dumps(other))
    damaged[len(damaged) // 2] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(damaged)


def test_halves_of_two_saves_are_refused(other):
    other.save("model.pt")
    quick(random_state=1).save("second.pt")
    Path("second.pt.ckpt").replace("model.pt.ckpt")
    for load in (FreEformerModel.load, TorchForecastingModel.load, model().load_weights):
        with pytest.raises(ValueError, match="different saves"):
            load("model.pt")


def test_saves_at_the_same_time_leave_a_pair_that_loads(trained, other):
    for _ in range(5):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda one: one.save("model.pt"), (trained, other)))
        assert FreEformerModel.load("model.pt").summary() in (trained.summary(), other.summary())


def test_saving_keeps_the_mode_of_an_earlier_file(other, forecaster):
    for name in ("model.pt", "forecaster.zip"):
        Path(name).touch(0o600)
    other.save("model.pt")
    forecaster.save("forecaster")
    assert [path.stat().st_mode & 0o777 for path in Path().iterdir()] == [0o600] * 3


@pytest.mark.parametrize("folder", ["model.pt", "model.pt.ckpt"])
def test_saving_onto_a_folder_leaves_no_file(other, folder):
    Path(folder).mkdir()
    with pytest.raises(IsADirectoryError, match="is a folder"):
        other.save("model.pt")
    assert list(Path().rglob("*")) == [Path(folder)]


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


def test_a_full_disk_leaves_the_earlier_files(trained, forecaster):
    for estimator in (trained, forecaster):
        estimator.save("model")
        before = files_here()
        with pytest.raises(OSError), full_disk():
            estimator.save("model")
        assert files_here() == before


def test_ctrl_c_between_the_two_files_leaves_the_earlier_pair(trained, other, monkeypatch):
    other.save("model.pt")
    before = files_here()
    monkeypatch.setattr(saving, "_checkpoint", lambda *_: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt):
        trained.save("model.pt")
    assert files_here() == before


def test_a_newer_format_is_refused(trained, forecaster, monkeypatch):
    trained.save("model.pt")
    forecaster.save("forecaster")
    monkeypatch.setattr(version, "FORMAT_VERSION", version.FORMAT_VERSION - 1)
    for load in (lambda: FreEformerModel.load("model.pt"), lambda: sktime.base.load("forecaster")):
        with pytest.raises(ValueError, match="newer freeformer_forecast"):
            load()


def test_the_best_checkpoint_holds_the_weights_that_fit_ends_with(tmp_path):
    place = {"model_name": "run", "work_dir": str(tmp_path)}
    original = model(n_epochs=3, save_checkpoints=True, **place)
    original.fit(ts(waves()), val_series=ts(waves(seed=1)), load_best=True, verbose=False)
    assert_same(FreEformerModel.load_from_checkpoint(**place).predict(6), original.predict(6))
    new = model()
    new.load_weights_from_checkpoint(**place)
    assert_same(new.predict(6, ts(waves())), original.predict(6))
