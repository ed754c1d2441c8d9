import numpy as np
import pandas as pd
import pytest
import torch
from darts.utils.data import SequentialTorchTrainingDataset
from hypothesis import given
from hypothesis import strategies as st
from synthetic import model, ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.nn.normalisation import Drift

SERIES = ts(waves(400))
COVARIATES = waves(400, ["cycle"]).assign(
    noise=np.random.default_rng(0).normal(size=400),
    constant=3.0,
    trend=1e9 + np.arange(400.0),
    late=np.where(np.arange(400) < 150, np.nan, -np.arange(400.0)),
)
DRIFTS = [0, 0, 0, 1, 1]


def shares(trained):
    return [part.drift.share.tolist() for part in (trained.network.past, trained.network.future)]


def test_trends_drift_and_cycles_noise_and_constants_do_not():
    trained = model().fit(SERIES, ts(COVARIATES), ts(COVARIATES), verbose=False)
    assert shares(trained) == [DRIFTS] * 2


def test_a_panel_drifts_within_its_series_and_not_between_them():
    each = [ts(COVARIATES.assign(constant=level)) for level in range(5)]
    assert shares(model().fit([SERIES] * 5, each, each, verbose=False)) == [DRIFTS] * 2


def test_a_datasets_samples_drift_as_their_series_does():
    known = ts(COVARIATES)
    samples = SequentialTorchTrainingDataset(SERIES, known, known, 24, 6)
    assert shares(model().fit_from_dataset(samples, verbose=False)) == [DRIFTS] * 2


def test_a_later_fit_keeps_what_the_weights_were_trained_on():
    trained = model().fit(SERIES, ts(COVARIATES), ts(COVARIATES), verbose=False)
    level = ts(COVARIATES.assign(trend=0.0))
    assert shares(trained.fit(SERIES, level, level, verbose=False)) == [DRIFTS] * 2


@given(st.floats(-9, 9), st.integers(1, 9))
def test_only_a_drifting_column_forgets_its_level_and_none_looks_ahead(level, lookback):
    drift, scores = Drift(2, lookback), torch.randn(3, 10, 2)
    drift.share[1] = 1
    moved = drift(scores + level) - drift(scores)
    torch.testing.assert_close(moved, torch.tensor([level, 0]).expand(3, 10, 2), atol=1e-4, rtol=0)
    assert drift(scores)[:, :lookback].equal(drift(scores[:, :lookback]))


@pytest.mark.parametrize(("kind", "most"), [("past_covariates", 1.05), ("future_covariates", 1.15)])
def test_an_unrelated_trend_among_the_covariates_costs_little(kind, most):
    steps = np.arange(700.0)
    y = pd.DataFrame({"y": waves(700, "y")["y"].to_numpy() + np.sin(steps**2 / 20_000)})

    def error(**known):
        trained = FreEformerModel(24, 12, random_state=0).fit(ts(y[:450]), **known, verbose=False)
        options = {"start": 500, "forecast_horizon": 12, "retrain": False}
        forecasts = trained.historical_forecasts(ts(y), **known, **options)
        return (forecasts.to_dataframe() - y).abs().mean().item()

    assert error(**{kind: ts(pd.DataFrame({"growth": np.exp(steps / 150)}))}) < most * error()
