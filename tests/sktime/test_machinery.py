"""The forecaster inside sktime's and scikit-learn's own tools."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.utils.validation import check_is_fitted
from sktime.base import load
from sktime.forecasting.compose import (
    EnsembleForecaster,
    StackingForecaster,
    TransformedTargetForecaster,
)
from sktime.forecasting.model_evaluation import evaluate
from sktime.forecasting.model_selection import ForecastingGridSearchCV
from sktime.forecasting.naive import NaiveForecaster
from sktime.performance_metrics.forecasting import MeanAbsoluteError
from sktime.registry import craft
from sktime.split import ExpandingWindowSplitter
from sktime.transformations.exponent import ExponentTransformer
from synthetic import assert_same, forecaster, waves

from freeformer_forecast import FreEformerForecaster, FreEformerModel

Y, FH = waves(), [1, 2, 3, 4, 5, 6]
CV = ExpandingWindowSplitter(FH, initial_window=150, step_length=20)


def errors(strategy, **options):
    results = evaluate(
        forecaster(),
        CV,
        Y,
        strategy=strategy,
        scoring=MeanAbsoluteError(),
        error_score="raise",
        **options,
    )
    return results["test_MeanAbsoluteError"]


@pytest.mark.parametrize("strategy", ["refit", "update", "no-update_params"])
def test_evaluate_scores_every_fold(strategy):
    scores = errors(strategy)
    assert len(scores) == 3 and (scores < 0.15).all()


def test_evaluate_gives_the_same_scores_on_loky():
    assert_same(
        errors("refit", backend="loky", backend_params={"n_jobs": 2}), errors("refit"), 1e-6
    )


def test_evaluate_gives_the_same_scores_on_a_dask_cluster():
    from dask.distributed import Client

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        assert_same(errors("refit", backend="dask"), errors("refit"), 1e-6)


def test_a_target_transform_wraps_it():
    pipeline = TransformedTargetForecaster([ExponentTransformer(0.5), forecaster()])
    assert_same(pipeline.fit(Y).predict(FH), forecaster().fit(Y**0.5).predict(FH) ** 2, 1e-6)


def test_an_ensemble_averages_it():
    ensemble = EnsembleForecaster([("ours", forecaster()), ("naive", NaiveForecaster())])
    expected = (forecaster().fit(Y["a"]).predict(FH) + Y["a"].iloc[-1]) / 2
    assert_same(ensemble.fit(Y["a"]).predict(FH), expected, 1e-9)


def test_stacking_learns_from_it():
    stack = StackingForecaster(
        [("ours", forecaster()), ("naive", NaiveForecaster())], LinearRegression()
    )
    assert_same(stack.fit(Y[:-12], fh=range(1, 13)).predict(), Y[-12:], 0.45)


def test_grid_search_finds_the_look_back_that_holds_a_period():
    search = ForecastingGridSearchCV(
        forecaster(calendar=False),
        CV,
        {"input_chunk_length": [1, 24]},
        error_score="raise",
        backend=None,
    )
    assert search.fit(Y).best_params_ == {"input_chunk_length": 24}


def test_craft_builds_it_from_text():
    built = craft(
        "FreEformerForecaster(24, d_model=4)",
        namespace_plugin={"FreEformerForecaster": FreEformerForecaster},
    )
    assert built == FreEformerForecaster(24, d_model=4)


@pytest.mark.parametrize("path", ["saved", "saved.v1", Path("saved.zip")])
def test_save_and_load_keep_forecasts_and_training(path):
    trained = forecaster().fit(Y[:150], fh=FH)
    trained.save(path).close()
    loaded = load(path)
    assert loaded.predict().equals(trained.predict())
    assert loaded.update(Y[150:]).predict().equals(trained.update(Y[150:]).predict())


def test_scikit_learn_habits():
    trained = forecaster().fit(Y)
    check_is_fitted(trained)
    assert isinstance(trained.get_fitted_params()["model"], FreEformerModel)
    copied = clone(trained)
    assert copied.get_params() == trained.get_params()
    with pytest.raises(NotFittedError):
        check_is_fitted(copied)
    assert copied.set_params(d_model=4).fit(Y).model_.network.config.d_model == 4


def test_threads_get_the_same_forecasts_as_one():
    trained = forecaster().fit(Y)
    with ThreadPoolExecutor(8) as pool:
        for n, forecast in enumerate(pool.map(trained.predict, range(1, 40)), 1):
            assert forecast.equals(trained.predict(n))
