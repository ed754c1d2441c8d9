import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from darts.utils import likelihood_models as likelihoods
from scipy.signal import lfilter
from synthetic import assert_same, fitted, model, ringing, ts, waves

from freeformer_forecast import FreEformerModel

RNG = np.random.default_rng(0)
ROWS = 3000
# Drawn here, so that a test's data does not depend on which tests ran before it.
NORMAL = {scale: RNG.normal(100, 2, ROWS) for scale in (1e-5, 1e4)}
LAPLACE = RNG.laplace(-500, 30, ROWS)
POISSON = {rate: RNG.poisson(rate, ROWS) for rate in (0.3, 400)}
NEGATIVE_BINOMIAL = RNG.negative_binomial(5, 0.1, ROWS)
EXPONENTIAL = RNG.exponential(size=ROWS)


def parameters(values, likelihood):
    """The mean forecast of each parameter, on the last third, which training did not see."""
    series = ts(pd.DataFrame({"y": values}, dtype=float))
    trained = FreEformerModel(48, 4, likelihood=likelihood, random_state=0).fit(
        series[:2000], verbose=False
    )
    forecasts = trained.historical_forecasts(
        series, start=2000, retrain=False, predict_likelihood_parameters=True
    )
    # From several windows, since the spread of one is itself noisy.
    origins = [series[:end] for end in range(2100, ROWS + 1, 100)]
    samples = [one.all_values() for one in trained.predict(4, origins, num_samples=200)]
    assert np.std(samples) == pytest.approx(values.std(), rel=0.3)
    return forecasts.to_dataframe().mean().to_dict()


@pytest.mark.parametrize("scale", NORMAL)
def test_gaussian_parameters_are_in_the_datas_units(scale):
    found = parameters(scale * NORMAL[scale], likelihoods.GaussianLikelihood())
    assert found["y_mu"] == pytest.approx(100 * scale, rel=0.005)
    assert found["y_sigma"] == pytest.approx(2 * scale, rel=0.1)


def test_laplace_parameters_are_in_the_datas_units():
    found = parameters(LAPLACE, likelihoods.LaplaceLikelihood())
    assert found == pytest.approx({"y_mu": -500, "y_b": 30}, rel=0.1)


@pytest.mark.parametrize("rate", POISSON)
def test_the_poisson_rate_is_the_mean(rate):
    found = parameters(POISSON[rate], likelihoods.PoissonLikelihood())
    assert found["y_lambda"] == pytest.approx(rate, rel=0.15)


@pytest.mark.parametrize(
    ("likelihood", "reach"),
    [
        (likelihoods.QuantileRegression([0.1, 0.5, 0.9]), None),
        (likelihoods.GaussianLikelihood(), scipy.stats.norm.ppf(0.9)),
        (likelihoods.LaplaceLikelihood(), scipy.stats.laplace.ppf(0.9)),
    ],
    ids=["quantiles", "gaussian", "laplace"],
)
def test_intervals_cover_held_out_data_that_is_noisier_than_the_training_data(likelihood, reach):
    draw = scipy.stats.laplace if "Laplace" in type(likelihood).__name__ else scipy.stats.norm
    noise = draw.rvs(size=(800, 3), random_state=0)
    frame = waves(800, noise=0) + noise * np.where(np.arange(800) < 300, 0.1, 0.16)[:, None]
    held_out = {"val_series": ts(frame[300:500])}
    trained = fitted(frame[:300], fit=held_out, likelihood=likelihood)
    origins = [ts(frame[:end]) for end in range(500, 800, 6)]
    found = trained.predict(6, origins, predict_likelihood_parameters=True)
    first, *_, last = np.moveaxis(np.reshape([one.values() for one in found], (300, 3, -1)), -1, 0)
    low, high = (first, last) if reach is None else (first - reach * last, first + reach * last)
    truth = frame[500:].to_numpy()
    assert ((low <= truth) & (truth <= high)).mean() == pytest.approx(0.8, abs=0.05)


def test_quantiles_are_those_of_a_skewed_noise():
    levels = [0.02, 0.1, 0.5, 0.9, 0.98]
    found = parameters(1000 + 10 * EXPONENTIAL, likelihoods.QuantileRegression(levels))
    found, right = np.array(list(found.values())), 1000 - 10 * np.log1p(-np.array(levels))
    assert found[:4] == pytest.approx(right[:4], abs=2)
    # Few values lie this far out, so its standard error is seven times the median's.
    assert found[4] == pytest.approx(right[4], abs=6)


def test_quantiles_never_cross_whatever_the_weights():
    trained = fitted(likelihood=likelihoods.QuantileRegression(), effort="quick")
    torch.nn.init.normal_(trained.network.head.weight, std=10)
    values = trained.predict(6, predict_likelihood_parameters=True).values().reshape(6, 3, -1)
    assert (np.diff(values) >= 0).all()


def test_parameters_follow_reordered_columns():
    trained = fitted(likelihood=likelihoods.GaussianLikelihood(), effort="quick")
    reordered = trained.predict(6, ts(waves()[["c", "a", "b"]]), predict_likelihood_parameters=True)
    assert list(reordered.components[:2]) == ["c_mu", "c_sigma"]
    assert (
        reordered
        == trained.predict(6, predict_likelihood_parameters=True)[list(reordered.components)]
    )


@pytest.mark.parametrize("n", [4, 15])
@pytest.mark.parametrize("mc_dropout", [False, True])
def test_samples_vary_stay_with_their_series_and_follow_the_seed(n, mc_dropout):
    trained = fitted(effort="quick")
    series = [ts(waves()), ts(1000 * waves())]
    options = {"num_samples": 50, "mc_dropout": mc_dropout, "random_state": 1}
    small, large = trained.predict(n, series, **options)
    assert small.all_values().shape == (n, 3, 50) and (small.all_values().std(-1) > 0).all()
    assert small.all_values().max() < 100 < large.all_values().min()
    assert_same(trained.predict(n, series, **options)[0], small)
    assert not trained.network.training


def test_a_constant_column_keeps_its_value_under_a_likelihood():
    trained = fitted(waves().assign(b=7.0), likelihood=likelihoods.LaplaceLikelihood())
    assert_same(trained.predict(9, num_samples=20)["b"].all_values(), 7.0, 1e-12)


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (likelihoods.BetaLikelihood(), "got BetaLikelihood"),
        (likelihoods.GaussianLikelihood(prior_mu=0), "no prior"),
    ],
)
def test_a_likelihood_that_cannot_be_rescaled_is_refused(likelihood, message):
    with pytest.raises(ValueError, match=message):
        model(likelihood=likelihood)


def test_negative_counts_are_refused():
    with pytest.raises(ValueError, match="'b' has negative"):
        fitted(waves().assign(b=-1.0), likelihood=likelihoods.PoissonLikelihood())


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_negative_binomial_parameters_are_recovered(seed):
    values = NEGATIVE_BINOMIAL
    if seed is not None:
        values = np.random.default_rng(seed).negative_binomial(5, 0.1, ROWS)
    found = parameters(values, likelihoods.NegativeBinomialLikelihood())
    assert found == pytest.approx({"y_r": 5, "y_p": 0.9}, rel=0.2)


def test_mc_dropout_changes_a_single_forecast():
    trained = fitted(ringing(), pretrained=False, dropout=0.5)
    first, second = (trained.predict(6, mc_dropout=True, random_state=seed) for seed in (0, 1))
    assert first != second and trained.predict(6) == trained.predict(6)


@pytest.mark.parametrize(
    "likelihood",
    [
        None,
        likelihoods.QuantileRegression([0.1, 0.5, 0.9]),
        likelihoods.GaussianLikelihood(),
        likelihoods.LaplaceLikelihood(),
        likelihoods.PoissonLikelihood(),
        likelihoods.NegativeBinomialLikelihood(),
    ],
    ids=lambda likelihood: type(likelihood).__name__,
)
def test_samples_are_paths_that_move_together_as_the_errors_do(likelihood):
    rng = np.random.default_rng(0)
    shocks = rng.normal(size=(1500, 1)) + 0.3 * rng.normal(size=(1500, 2))
    frame = pd.DataFrame(400 + 10 * lfilter([1], [1, -0.9], shocks, 0), columns=["a", "b"]).round()
    trained = fitted(frame, likelihood=likelihood, effort="quick")
    paths = trained.predict(6, num_samples=500).all_values()
    assert np.corrcoef(paths[4, 0], paths[5, 0])[0, 1] > 0.6
    assert np.corrcoef(paths[4, 0], paths[4, 1])[0, 1] > 0.6
    assert (trained.predict(6) == trained.predict(6)) == (likelihood is None)
