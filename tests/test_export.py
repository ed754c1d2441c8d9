"""An export takes many seconds, so each graph here is checked for several things."""

import json
import logging
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from darts.utils import likelihood_models as likelihoods
from darts.utils.onnx.inference import run_onnx_prediction
from saved_models.cases import CASES, darts_inputs, open_model, record_of
from synthetic import ts, waves

from freeformer_forecast import PAPER, FreEformerModel

QUICK = {"effort": "quick", "random_state": 0}


@pytest.fixture(autouse=True)
def untraced(monkeypatch):
    """torch writes a slow trace of each export for any handler, such as pytest's."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda _: None)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])


def exported(model, **options):
    model.to_onnx("model.onnx", **options)
    return onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])


def check(model, session, series, tolerance, **covariates):
    """One batch of ``series`` through onnxruntime, against ``predict``. Naive stamps are UTC."""
    lookback, horizon = model.network.lookback, model.network.horizon
    inputs = {
        "past_target": np.stack([one.values() for one in series]),
        "last_time": np.array([int(one.end_time().timestamp()) for one in series]),
        "static_covariates": np.array([one.static_covariates_values() for one in series]),
    }
    for name, table in covariates.items():
        ahead = horizon if name == "future_covariates" else 0
        ends = [table.get_index_at_point(one.end_time()) + 1 for one in series]
        inputs[name] = np.stack([table.values()[end - lookback : end + ahead] for end in ends])
    (actual,) = session.run(None, {one.name: inputs[one.name] for one in session.get_inputs()})
    expected = model.predict(
        horizon,
        series,
        **{name: [table] * len(series) for name, table in covariates.items()},
        predict_likelihood_parameters=model.likelihood is not None,
    )
    expected = np.stack([one.values() for one in expected])
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(
        actual.reshape(expected.shape), expected, rtol=0, atol=tolerance, equal_nan=False
    )


def test_every_input_at_any_batch_size_and_scale_across_a_change_of_the_clocks():
    rng, rows = np.random.default_rng(0), 700
    times = pd.date_range("2024-03-10", periods=rows + 6, freq="h")
    hours = times.tz_localize("UTC").tz_convert("Europe/Berlin").hour.to_numpy()
    past, future = (
        pd.DataFrame(rng.normal(size=(rows + 6, 2)), times, list(x)) for x in ("pq", "fg")
    )
    walk = rng.normal(size=rows + 6).cumsum()
    y = pd.DataFrame(
        {"a": walk, "b": np.roll(walk, 3), "c": 2 * future["f"] + np.roll(past["p"], 2)}, times
    )
    y = (1e9 + y.add(6.0 * (hours > 8), axis=0))[:rows]
    past.iloc[::9, 1], future.iloc[::11, 1] = np.nan, np.nan
    covariates = {"past_covariates": ts(past), "future_covariates": ts(future)}
    static = {"static_covariates": pd.DataFrame({"size": [1.0, 2.0, 5.0]})}
    likelihood = likelihoods.QuantileRegression([0.1, 0.5, 0.9])
    model = FreEformerModel(48, 6, likelihood=likelihood, time_zone="Europe/Berlin", random_state=0)
    summary = model.fit(ts(y, **static), **covariates, verbose=False).summary()
    assert summary.leaders and "day" in summary.cycles and {"p", "f"} <= {*summary.covariates_used}

    session = exported(model, external_data=True)
    assert len(session.get_inputs()) == 5 and Path("model.onnx.data").exists()
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    assert columns["series"] == ["a", "b", "c"]
    # An empty window, a flat one, scattered gaps and a spike. The clocks change at row 505.
    y.iloc[100:160, 0], y.iloc[95:160, 1], y.iloc[::7, 2] = np.nan, 1e9, np.nan
    y.iloc[290, 0] += 1e3
    for count, ends in [(48, [300]), (48, [60, 502, 520, 700]), (120, [155, 300]), (9, [200, 400])]:
        windows = [ts(y[end - count : end], **static) for end in ends]
        check(model, session, windows, 1e-3, **covariates)
    with pytest.raises(TypeError, match="future_covariates and last_time"):
        run_onnx_prediction(6, session, ts(y, **static), *covariates.values(), verbose=False)


def test_an_automatic_look_back_with_bounds_and_counts():
    rng = np.random.default_rng(0)
    y = (waves(200, "ab", freq="B", period=5) - 10).clip(lower=0) * 9
    y = ts(pd.DataFrame(rng.poisson(y * rng.gamma(3, 1 / 3, y.shape)), y.index, dtype="float32"))
    likelihood = likelihoods.NegativeBinomialLikelihood()
    model = FreEformerModel(output_chunk_length=5, likelihood=likelihood, bounds=(1, 6), **QUICK)
    model.fit(y, verbose=False)
    assert model.network.cycles is not None
    check(model, exported(model), [y[start : start + 150] for start in (0, 33, 50)], 1e-3)


def test_the_published_form_also_through_darts_own_runner():
    small = {"d_model": 8, "n_heads": 2, "d_ff": 8, "embed_size": 2, "n_epochs": 1}
    y = ts(waves(100).astype("float32"))
    model = FreEformerModel(24, 6, **PAPER | small, random_state=0).fit(y, verbose=False)
    session = exported(model, opset_version=18)
    check(model, session, [y[start : start + 24] for start in (0, 33, 70)], 1e-4)
    forecast, expected = run_onnx_prediction(6, session, y, verbose=False), model.predict(6)
    assert forecast.time_index.equals(expected.time_index)
    np.testing.assert_allclose(forecast.values(), expected.values(), atol=1e-4)


def test_a_model_of_an_earlier_release():
    (case,) = (case for case in CASES if case["name"] == "format_7/gated")
    model, series = open_model(case), darts_inputs(record_of(case))["series"]
    session = exported(model)
    for one in series:
        check(model, session, [one], 1e-4)


def test_what_cannot_be_exported_is_refused_before_anything_is_written():
    model = FreEformerModel(24, 6, **QUICK)
    with pytest.raises(ValueError, match="Call `fit`"):
        model.to_onnx("model.onnx")
    model.fit(ts(waves()), verbose=False)
    with pytest.raises(ValueError, match="`opset_version` must be at least 18"):
        model.to_onnx("model.onnx", opset_version=17)
    with pytest.raises(ValueError, match="dynamo"):
        model.to_onnx("model.onnx", dynamo=False)
    assert not list(Path().iterdir())
