"""`summary` and `explain_forecast`, in the user's own labels."""

import numpy as np
import pandas as pd
import pytest
from synthetic import assert_same, events, forecaster, panel, waves

from freeformer_forecast import FreEformerForecaster


@pytest.fixture(scope="module")
def weather():
    y, X = (frame.tz_localize("UTC").tz_convert("Asia/Tokyo") for frame in events(906))
    X = pd.DataFrame({"sky": X["flag"].map({0: "clear", 1: "storm"}), 7: 1.0})
    X.iloc[900:, 0] = ["clear", "clear", "storm", "clear", "clear", "clear"]
    trained = FreEformerForecaster(random_state=0, verbose=False)
    return trained.fit(y[:900].set_axis([3], axis=1), X, fh=range(1, 7))


def test_the_summary_names_the_columns_of_x(weather):
    summary = weather.summary()
    assert (summary.covariates_used, summary.covariates_ignored) == (["sky"], [7])
    assert summary.horizon == 6 and "sky" in repr(summary)


def test_the_parts_add_up_on_the_users_index(weather):
    report = weather.explain_forecast([1, 3])
    assert list(weather.fh) == [1, 2, 3, 4, 5, 6]
    pd.testing.assert_frame_equal(report.forecast, weather.predict().take([0, 2]), check_freq=False)
    assert_same(report.parts[3, "sky"], [0, 5], 0.5)
    assert report.history.index[-1] == weather.cutoff[0]
    assert report.plot().axes


def test_a_panel_explains_one_instance():
    frames = {"north": waves(120), "south": 50 * waves(90)}
    y = panel({name: frame.to_period() for name, frame in frames.items()})
    trained = forecaster().fit(y, fh=[1, 8]).update(y[["c", "a"]], update_params=False)
    report, expected = trained.explain_forecast(instance="south"), trained.predict().loc["south"]
    assert report.parts.index.equals(expected.index) and list(report.history) == ["c", "a"]
    np.testing.assert_allclose(report.forecast, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="such as 'north'"):
        trained.explain_forecast()
