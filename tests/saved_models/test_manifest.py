"""Each model in manifest.json opens, and forecasts as it did. Never rewrite these files."""

import pickle

import numpy as np
import pytest
from saved_models.cases import CASES, darts_inputs, forecast, open_model, record_of
from synthetic import ts, waves


def cases(*kinds):
    return [pytest.param(case, id=case["name"]) for case in CASES if case["kind"] in kinds]


@pytest.mark.parametrize("case", cases("darts", "sktime", "pickle", "run"))
def test_a_saved_model_gives_the_forecasts_that_it_gave(case):
    opened, record = open_model(case), record_of(case)
    assert record["forecasts"]
    for model in (opened, pickle.loads(pickle.dumps(opened))):
        for n, expected in record["forecasts"].items():
            np.testing.assert_allclose(forecast(case, model, record, int(n)), expected, 1e-5, 1e-4)


@pytest.mark.parametrize("case", [one for one in cases("darts") if "format_7" in one.id])
def test_a_saved_model_with_any_output_trains_on(case):
    model, record = open_model(case), record_of(case)
    before = forecast(case, model, record, 1)
    data = {name: group[0] for name, group in darts_inputs(record).items()}
    model.fit(**data, epochs=1, verbose=False)
    after = forecast(case, model, record, 1)
    assert np.isfinite(after).all() and not np.array_equal(before, after)


@pytest.mark.parametrize("case", cases("run"))
def test_a_checkpointed_run_resumes(case):
    model, record = open_model(case), record_of(case)
    before = forecast(case, model, record, 2)
    model.fit(darts_inputs(record)["series"][0], epochs=20, verbose=False)
    after = forecast(case, model, record, 2)
    assert np.isfinite(after).all() and not np.array_equal(before, after)


@pytest.mark.parametrize("case", cases("unfitted"))
def test_a_model_saved_before_its_fit_can_be_fitted(case):
    model = open_model(case).fit(ts(waves(60, "a")), verbose=False)
    assert model.predict(2, predict_likelihood_parameters=True).shape == (2, 3, 1)
