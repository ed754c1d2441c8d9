import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from darts.utils import likelihood_models as likelihoods
from synthetic import AUTOMATIC, model, ts, waves


def exported(trained):
    trained.to_onnx("model.onnx")
    return onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])


def check(trained, session, frames, tolerance, **covariates):
    """One batch of ``frames`` through onnxruntime, against ``predict`` for each."""
    inputs = {
        "past_target": np.stack(frames),
        "last_time": np.array([int(frame.index[-1].timestamp()) for frame in frames]),
    }
    options = {"predict_likelihood_parameters": trained.likelihood is not None}
    static = covariates.pop("static_covariates", None)
    if static is not None:
        inputs["static_covariates"] = np.stack([static] * len(frames))
    for name, table in covariates.items():
        ahead = 6 if name == "future_covariates" else 0
        ends = [table.index.get_loc(frame.index[-1]) + 1 for frame in frames]
        inputs[name] = np.stack([table[end - 24 : end + ahead] for end in ends])
        options[name] = [ts(table)] * len(frames)
    (actual,) = session.run(
        None, {given.name: inputs[given.name] for given in session.get_inputs()}
    )
    expected = trained.predict(
        6, [ts(frame, static_covariates=static) for frame in frames], **options
    )
    expected = np.stack([one.values() for one in expected])
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(
        actual.reshape(expected.shape), expected, rtol=0, atol=tolerance, equal_nan=False
    )


def test_covariates_gaps_and_quantiles_at_any_batch_size_and_scale():
    y, static = 1e9 + waves(300, freq="D", period=7), pd.DataFrame({"size": [1.0, 2.0, 5.0]})
    y.iloc[100:130, 0], y.iloc[95:130, 1], y.iloc[::7, 2] = np.nan, 1e9, np.nan
    past, future = (
        waves(310, names, seed=1, freq="D", noise=1).where(lambda x: x < 12)
        for names in ("pq", "fg")
    )
    past["q"], future["g"] = np.arange(310.0), future["g"] - np.arange(310)
    trained = model(likelihood=likelihoods.QuantileRegression([0.1, 0.5, 0.9]), **AUTOMATIC)
    trained.fit(ts(y, static_covariates=static), ts(past), ts(future), verbose=False)
    assert trained.network.hedge.trust < 1 and trained.network.future.drift.share.any()
    session = exported(trained)
    assert len(session.get_inputs()) == 5
    covariates = {"past_covariates": past, "future_covariates": future, "static_covariates": static}
    for rows, ends in [(24, [128]), (24, [50, 110, 128, 300]), (70, [129, 250])]:
        check(trained, session, [y[end - rows : end] for end in ends], 1e-4, **covariates)
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"])["series"] == [
        "a",
        "b",
        "c",
    ]


@pytest.mark.parametrize(
    ("freq", "options"),
    [
        ("h", {}),
        ("MS", {"basis": "db4", "likelihood": likelihoods.GaussianLikelihood()}),
        (
            "B",
            {
                "basis": "legendre",
                "branches": "joint",
                "likelihood": likelihoods.PoissonLikelihood(),
            },
        ),
        ("h", {"basis": np.tril(np.ones((24, 24))), "calendar": False, "attention": "softmax"}),
    ],
)
def test_every_kind_of_basis_clock_and_output(freq, options):
    y = waves(freq=freq, period=5 if freq == "B" else 12).astype("float32")
    trained = model(**options).fit(ts(y), verbose=False)
    assert (trained.network.cycles is not None) == options.get("calendar", True)
    check(trained, exported(trained), [y[start : start + 24] for start in (0, 33, 170)], 1e-4)


def test_an_unfitted_model_is_refused():
    with pytest.raises(ValueError, match="Call `fit`"):
        model().to_onnx("model.onnx")
