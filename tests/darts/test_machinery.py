"""The model inside Darts' and scikit-learn's own tools."""

import numpy as np
import pytest
from darts.metrics import mae
from darts.models import ConformalNaiveModel, NaiveEnsembleModel, RegressionEnsembleModel
from sklearn.base import clone
from synthetic import QUICK, assert_same, fitted, model, ts, waves

from freeformer_forecast import FreEformerModel

SERIES = ts(waves(200))
SILENT = {"pl_trainer_kwargs": {"enable_progress_bar": False}}


def test_a_retraining_backtest_equals_fitting_at_each_origin():
    forecasts = model(**SILENT).historical_forecasts(
        SERIES,
        start=150,
        start_format="position",
        forecast_horizon=6,
        stride=30,
        last_points_only=False,
    )
    assert forecasts == [fitted(waves(200)[:origin]).predict(6) for origin in (150, 180)]


@pytest.mark.parametrize("freq", ["h", "D", "B", "W", "MS"])
def test_backtest_and_residuals_agree_at_any_frequency(freq):
    frame = waves(freq=freq)
    trained, options = fitted(frame[:150]), {"start": frame.index[150], "retrain": False}
    residuals = trained.residuals(ts(frame), **options)
    assert len(residuals) == 50
    error = trained.backtest(ts(frame), metric=mae, **options)
    assert error == pytest.approx(np.abs(residuals.values()).mean()) and error < 0.15


def test_gridsearch_finds_the_look_back_that_holds_a_period():
    grid = {"input_chunk_length": [1, 24], "output_chunk_length": [6], "calendar": [False]}
    grid |= {name: [value] for name, value in (QUICK | SILENT).items()}
    _, best, _ = FreEformerModel.gridsearch(grid, SERIES[:180], val_series=SERIES[180:], metric=mae)
    assert best["input_chunk_length"] == 24


def test_a_naive_ensemble_averages_and_survives_saving():
    ensemble = NaiveEnsembleModel([model(random_state=seed, **SILENT) for seed in (0, 1)]).fit(
        SERIES
    )
    alone = [fitted(random_state=seed).predict(6) for seed in (0, 1)]
    assert_same(ensemble.predict(6), (alone[0] + alone[1]) / 2, 1e-9)
    ensemble.save("ensemble.pkl")
    assert_same(NaiveEnsembleModel.load("ensemble.pkl").predict(6), ensemble.predict(6))


def test_a_regression_ensemble_forecasts_well():
    members = [model(lookback, n_epochs=None, **SILENT) for lookback in (12, 24)]
    ensemble = RegressionEnsembleModel(members, 60, train_using_historical_forecasts=True)
    assert mae(SERIES, ensemble.fit(SERIES[:-6]).predict(6)) < 0.2


def test_a_conformal_model_covers_and_survives_saving():
    series = ts(waves(500))
    conformal = ConformalNaiveModel(fitted(), [0.1, 0.5, 0.9], cal_length=150)
    options = {"predict_likelihood_parameters": True, "num_samples": 1}
    bands = conformal.historical_forecasts(
        series, start=400, start_format="position", **options
    ).values()
    truth = series.values()[400:]
    assert ((bands[:, 0::3] <= truth) & (truth <= bands[:, 2::3])).mean() == pytest.approx(
        0.8, abs=0.08
    )
    conformal.save("conformal.pkl")
    loaded = ConformalNaiveModel.load("conformal.pkl")
    assert loaded.predict(3, series, **options) == conformal.predict(3, series, **options)


class Wide(FreEformerModel):
    def __init__(self, days=1, **options):
        super().__init__(24 * days, d_model=12, **options)


def test_a_users_subclass_fits_clones_and_loads():
    trained = Wide(2, n_epochs=1, random_state=0).fit(SERIES, verbose=False)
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


def test_shap_values_add_up_to_the_forecast():
    from darts.explainability import ShapExplainer

    frame = waves(60, "a")
    trained = fitted(frame, 6, 2, calendar=False)
    explained = ShapExplainer(trained).explain(ts(frame[-9:]), horizons=[1])
    shap = explained.get_shap_explanation_object(1)
    total = shap.values.sum(1) + shap.base_values
    assert total[-1] == pytest.approx(trained.predict(1).values().item(), abs=1e-4)
