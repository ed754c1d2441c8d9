"""The model inside Darts' and scikit-learn's own tools."""

import numpy as np
import pytest
from darts.metrics import mae
from darts.models import (
    ConformalNaiveModel,
    ConformalQRModel,
    NaiveEnsembleModel,
    RegressionEnsembleModel,
)
from sklearn.base import clone
from synthetic import assert_same, fitted, model, ts, waves

from freeformer_forecast import FreEformerModel

SERIES = ts(waves(200))
SILENT = {"pl_trainer_kwargs": {"enable_progress_bar": False}}


@pytest.mark.parametrize("lookback", [24, None])
def test_a_retraining_backtest_equals_fitting_at_each_origin(lookback):
    forecasts = model(lookback, **SILENT).historical_forecasts(
        SERIES,
        start=150,
        start_format="position",
        forecast_horizon=6,
        stride=30,
        last_points_only=False,
    )
    assert forecasts == [fitted(waves(200)[:origin], lookback).predict(6) for origin in (150, 180)]


@pytest.mark.parametrize("freq", ["h", "D", "B", "W", "MS"])
def test_backtest_and_residuals_agree_at_any_frequency(freq):
    frame = waves(freq=freq)
    trained = fitted(frame[:150], effort="quick")
    options = {"start": frame.index[150], "retrain": False}
    residuals = trained.residuals(ts(frame), **options)
    assert len(residuals) == 50
    error = trained.backtest(ts(frame), metric=mae, **options)
    assert error == pytest.approx(np.abs(residuals.values()).mean()) and error < 0.15


def test_gridsearch_finds_the_look_back_that_holds_a_period():
    grid = {"input_chunk_length": [1, None], "output_chunk_length": [6], "calendar": [False]}
    grid |= {name: [value] for name, value in (SILENT | {"random_state": 0}).items()}
    _, best, _ = FreEformerModel.gridsearch(grid, SERIES[:180], val_series=SERIES[180:], metric=mae)
    assert best["input_chunk_length"] is None


def test_a_naive_ensemble_averages_and_survives_saving():
    ensemble = NaiveEnsembleModel([model(random_state=seed, **SILENT) for seed in (0, 1)]).fit(
        SERIES
    )
    alone = [fitted(random_state=seed).predict(6) for seed in (0, 1)]
    assert_same(ensemble.predict(6), (alone[0] + alone[1]) / 2, 1e-9)
    assert ensemble.predict(6, num_samples=20).all_values().std(-1).min() > 0
    ensemble.save("ensemble.pkl")
    assert_same(NaiveEnsembleModel.load("ensemble.pkl").predict(6), ensemble.predict(6))


def test_a_regression_ensemble_forecasts_well():
    members = [model(lookback, **SILENT) for lookback in (12, None)]
    ensemble = RegressionEnsembleModel(members, 60, train_using_historical_forecasts=True)
    assert mae(SERIES, ensemble.fit(SERIES[:-6]).predict(6)) < 0.2


@pytest.mark.parametrize("kind", [ConformalNaiveModel, ConformalQRModel])
def test_a_conformal_model_covers_and_survives_saving(kind):
    series = ts(waves(500))
    conformal = kind(fitted(lookback=None), [0.1, 0.5, 0.9], cal_length=150)
    options = {"predict_likelihood_parameters": True, "num_samples": 1, "random_state": 0}
    bands = conformal.historical_forecasts(
        series, start=400, start_format="position", **options
    ).values()
    truth = series.values()[400:]
    assert ((bands[:, 0::3] <= truth) & (truth <= bands[:, 2::3])).mean() == pytest.approx(
        0.8, abs=0.08
    )
    conformal.save("conformal.pkl")
    loaded = kind.load("conformal.pkl")
    assert loaded.predict(3, series, **options) == conformal.predict(3, series, **options)


class Wide(FreEformerModel):
    def __init__(self, days=1, **options):
        super().__init__(24 * days, d_model=12, **options)


def test_a_users_subclass_fits_clones_and_loads():
    trained = Wide(2, effort="quick", random_state=0).fit(SERIES, verbose=False)
    assert (trained.output_chunk_length, trained.network.config.d_model) == (12, 12)
    trained.save("wide.pt")
    for other in (Wide.load("wide.pt"), clone(trained).fit(SERIES, verbose=False)):
        assert type(other) is Wide and other.predict(5) == trained.predict(5)


def test_scikit_learn_habits():
    untrained = model()
    assert untrained.fit(SERIES, verbose=False) is untrained
    copied = clone(untrained)
    assert copied.get_params() == untrained.get_params() and not copied.model_created
    assert copied.set_params(d_model=4, input_chunk_length=12) is copied
    assert copied.fit(SERIES, verbose=False).predict(6) == fitted(lookback=12, d_model=4).predict(6)


def test_a_misspelt_argument_gets_a_hint_and_the_list():
    with pytest.raises(ValueError, match=r"n_epoch'.*mean `n_epochs`.*'d_model'"):
        FreEformerModel(24, n_epoch=3)
    with pytest.raises(ValueError, match="d_modle"):
        model().set_params(d_modle=4)


@pytest.mark.parametrize(("lookback", "first"), [(24, 24), (None, 8)])
def test_a_backtest_starts_after_a_given_look_back_or_else_after_a_few_rows(lookback, first):
    trained = fitted(lookback=lookback, effort="quick", **SILENT)
    fixed = trained.historical_forecasts(SERIES, retrain=False)
    retrained = trained.untrained_model().historical_forecasts(SERIES, stride=100)
    assert [fixed.start_time(), retrained.start_time()] == list(
        SERIES.time_index[[first, first + 6]]
    )
    assert_same(fixed[40], trained.predict(1, SERIES[: first + 40]), 1e-5)


def test_a_new_model_chooses_its_look_back_afresh_and_a_later_fit_keeps_it():
    trained, longer = fitted(waves(40), None, effort="quick"), ts(waves(600))
    chosen, fresh = trained.input_chunk_length, trained.untrained_model()
    assert fresh.input_chunk_length is None
    assert fresh.fit(longer, verbose=False).input_chunk_length > chosen
    assert trained.fit(longer, verbose=False).input_chunk_length == chosen


def test_effort_point_and_bounds_do_what_they_say():
    frame = waves(600, "a", period=1, noise=0) + np.random.default_rng(0).exponential(size=(600, 1))
    median, mean, bounded = (
        fitted(frame, effort="quick", **options)
        for options in ({}, {"point": "mean"}, {"bounds": (0, 10.5)})
    )
    assert median.summary().steps == 0
    assert (mean.predict(6).values() > median.predict(6).values()).all()
    assert bounded.predict(6, num_samples=50).all_values().max() == 10.5


@pytest.mark.filterwarnings("ignore")
def test_shap_values_add_up_to_the_forecast_at_a_long_look_back():
    from darts.explainability import ShapExplainer

    series, known = ts(waves(180, "a")), ts(waves(190, "fg", seed=1))
    trained = model(168, 2, calendar=False, effort="quick")
    trained.fit(series, future_covariates=known, verbose=False)
    # SHAP's default of 500 evaluations allows 249 inputs, and here there are 3 × 168 + 2 × 2.
    with pytest.raises(ValueError, match="max_evals"):
        ShapExplainer(trained).explain(series[-170:], None, known)
    explainer = ShapExplainer(trained, max_evals=2 * 508 + 1)
    explained = explainer.explain(series[-170:], None, known, horizons=[1])
    shap = explained.get_shap_explanation_object(1)
    total = shap.values.sum(1) + shap.base_values
    assert total[-1] == pytest.approx(trained.predict(1).values().item(), abs=1e-4)
