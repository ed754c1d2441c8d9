"""Intervals, distributions and paths, which every forecaster has."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from darts.utils.likelihood_models import NegativeBinomialLikelihood
from scipy import stats
from sktime.performance_metrics.forecasting.probabilistic import CRPS
from synthetic import assert_same, forecaster, panel, ts, waves

from freeformer_forecast import FreEformerForecaster
from freeformer_forecast.sktime.distribution import SCORES, QuantileDistribution

Y, FH = waves(1700, noise=0.5), range(1, 13)
LEVELS = [0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975]
WALK = pd.Series(np.random.default_rng(0).normal(size=8000).cumsum())
COUNTS = pd.Series(np.random.default_rng(0).poisson(0.6, 400))


@pytest.fixture(scope="module")
def trained():
    return FreEformerForecaster(random_state=0, verbose=False).fit(Y[:1200], fh=FH)


@pytest.fixture(scope="module")
def walker():
    return FreEformerForecaster(48, 8, random_state=0, verbose=False).fit(WALK)


def test_intervals_nest_and_cover_with_nothing_set(trained):
    trained, covered = copy.deepcopy(trained), []
    for cutoff in range(1200, 1680, 12):
        trained.update(Y[:cutoff], update_params=False)
        values = trained.predict_quantiles(alpha=LEVELS).to_numpy().reshape(12, 3, 7)
        assert (np.diff(values) > 0).all()
        covered.append(Y[cutoff : cutoff + 12].to_numpy()[..., None] < values)
    assert np.mean(covered, (0, 1, 2)) == pytest.approx(LEVELS, abs=0.04)
    assert_same(trained.predict(), values[..., 3], 1e-6)
    assert_same(trained.predict_interval(coverage=0.8), values[..., [1, 5]].reshape(12, 6), 1e-6)


def test_the_variance_and_the_distribution_agree_with_the_quantiles(trained):
    assert trained.predict_var().mean(axis=None) == pytest.approx(0.25, rel=0.3)
    distribution, quantiles = trained.predict_proba(), trained.predict_quantiles(alpha=LEVELS)
    assert_same(distribution.quantile(LEVELS), quantiles, 0.01)
    # About 0.28 for this noise, were its distribution known.
    assert 0.2 < CRPS()(Y[1200:1212][["a"]], distribution.loc[:, ["a"]]) < 0.4


def test_the_distribution_is_right_for_normal_quantiles():
    x = pd.DataFrame({"a": [-14.0, 0.0, 3.7]})
    ours = QuantileDistribution(np.tile(1 + 3 * SCORES, (3, 1, 1)), x.index, x.columns)
    exact = stats.norm(1, 3)
    assert_same(ours.cdf(x), exact.cdf(x), 1e-9)
    assert_same(ours.pdf(x), exact.pdf(x), 1e-9)
    assert_same(ours.ppf(ours.cdf(x))[1:], x[1:], 1e-6)
    assert_same(ours.var(), 9, 0.01)
    assert ours.iat[1, 0].cdf(1.0) == pytest.approx(0.5)
    assert_same(ours.iloc[[2]].mean(), 1, 1e-9)
    assert_same(ours.energy(), 6 / np.sqrt(np.pi), 0.01)


def test_a_random_walks_interval_keeps_widening_beyond_the_trained_horizon(walker):
    widths = np.diff(walker.predict_interval([8, 32], coverage=0.8))[:, 0]
    assert widths[1] / widths[0] == pytest.approx(2, abs=0.5)


def test_a_random_walks_paths_wander(walker):
    paths = walker.predict_samples([4, 8], n_samples=2000)[0].unstack()
    assert paths.corr().iloc[0, 1] == pytest.approx(0.5**0.5, abs=0.12)
    np.testing.assert_allclose(walker.predict_var([4, 8], cov=True), paths.cov(), rtol=0.15)
    # Over several windows, since the spread of one is itself noisy.
    moved, widths = copy.deepcopy(walker), []
    for cutoff in range(6000, 8000, 100):
        moved.update(WALK[:cutoff], update_params=False)
        widths.append(np.diff(moved.predict_interval([4, 8], coverage=0.8))[:, 0])
    np.testing.assert_allclose(np.mean(widths, 0), 2 * 1.2816 * np.sqrt([4, 8]), rtol=0.17)


def test_samples_equal_darts_and_change_nothing(trained):
    before = pickle.dumps(trained)
    samples = trained.predict_samples([2, 5], n_samples=7)
    assert pickle.dumps(trained) == before
    assert samples.index.names == ["sample", "time"] and list(samples) == list(Y)
    assert samples.loc[6].index.equals(Y.index[[1201, 1204]])
    paths = trained.model_.predict(5, ts(Y[:1200]), num_samples=7, random_state=0).all_values()
    assert_same(samples, np.moveaxis(paths[[1, 4]], -1, 0).reshape(14, 3), 1e-6)
    assert not samples.equals(trained.predict_samples([2, 5], n_samples=7, random_state=1))


def test_each_instance_is_sampled_at_its_own_size_and_stamps():
    y = panel({"big": 1000 * waves(120, "y"), "small": waves(90, "y")})
    samples = forecaster().fit(y).predict_samples([1, 2], n_samples=50)
    assert samples.index.names == ["sample", "id", "time"]
    assert samples.loc[0, "small"].index[0] == waves(91).index[-1]
    np.testing.assert_allclose(samples.groupby("id")["y"].median(), [10_000, 10], rtol=0.15)


def test_counts_have_a_mean_and_no_negative_value():
    trained = forecaster(point="mean").fit(COUNTS, fh=range(1, 7))
    assert trained.predict().mean() == pytest.approx(0.6, abs=0.15)
    assert trained.predict_proba().sample(200).min(axis=None) == 0
    assert trained.predict_samples().min(axis=None) == 0


def test_a_count_likelihood_gives_whole_numbers():
    trained = forecaster(likelihood=NegativeBinomialLikelihood()).fit(COUNTS, fh=[1, 2])
    for values in (trained.predict_samples(), trained.predict_quantiles(alpha=[0.2, 0.95])):
        assert (values % 1 == 0).all(axis=None) and values.max(axis=None) > 0


def test_naming_quantiles_changes_no_forecast():
    plain, named = (forecaster(**one).fit(Y[:200], fh=[1]) for one in ({}, {"quantiles": [0.1]}))
    assert named.model_.likelihood.quantiles == [0.1, 0.5, 0.9]
    assert named.predict().equals(plain.predict())
    assert named.predict_interval().equals(plain.predict_interval())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: forecaster(quantiles=[10, 90]).fit(Y), "between 0 and 1"),
        (
            lambda _: forecaster(quantiles=[0.1], likelihood=NegativeBinomialLikelihood()).fit(Y),
            "not both",
        ),
        (lambda trained: trained.predict_samples([0, 1]), "after the cutoff"),
        (lambda trained: trained.predict_samples(n_samples=0), "`n_samples` must be at least 1"),
    ],
)
def test_bad_requests_are_named(trained, call, message):
    with pytest.raises(ValueError, match=message):
        call(trained)
