import numpy as np
import pandas as pd
import pytest
import scipy.stats
from darts.utils import likelihood_models as likelihoods
from pytorch_lightning import Callback
from synthetic import assert_same, fitted, model, ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.training import selection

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


def test_negative_binomial_parameters_are_recovered():
    found = parameters(NEGATIVE_BINOMIAL, likelihoods.NegativeBinomialLikelihood())
    assert found == pytest.approx({"y_r": 5, "y_p": 0.9}, rel=0.2)


def test_intervals_are_widened_by_weights_that_never_trained_on_the_held_out_rows(monkeypatch):
    # The newest rows gain a second period, which only the refit can learn.
    frame = waves(400)
    frame[-70:] += 0.15 * (waves(400, period=7, noise=0) - frame.mean())[-70:]
    options = {"n_epochs": None, "likelihood": likelihoods.QuantileRegression([0.1, 0.5, 0.9])}
    refitted = fitted(frame, **options).network
    monkeypatch.setattr(selection, "REFIT_RATE", 0)
    unchanged = fitted(frame, **options).network
    assert not refitted.head.weight.equal(unchanged.head.weight)
    assert 1 < refitted.output.widening == unchanged.output.widening < 2**0.5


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
    trained = fitted(frame[:300], fit=held_out, likelihood=likelihood, n_epochs=15)
    origins = [ts(frame[:end]) for end in range(500, 800, 6)]
    found = trained.predict(6, origins, predict_likelihood_parameters=True)
    first, *_, last = np.moveaxis(np.reshape([one.values() for one in found], (300, 3, -1)), -1, 0)
    low, high = (first, last) if reach is None else (first - reach * last, first + reach * last)
    truth = frame[500:].to_numpy()
    assert ((low <= truth) & (truth <= high)).mean() == pytest.approx(0.8, abs=0.05)


def test_a_run_that_dies_in_its_refit_still_widens_by_the_weights_from_before(monkeypatch):
    def die_in_the_refit(self, trainer, module):
        search = module.selection.search
        if search.refit_from is not None and trainer.current_epoch >= search.refit_from:
            raise MemoryError

    frame = waves(400)
    frame[-70:] += 0.15 * (waves(400, period=7, noise=0) - frame.mean())[-70:]
    options = {"n_epochs": None, "likelihood": likelihoods.GaussianLikelihood()}
    expected = fitted(frame, **options).network.output.widening
    place = {"model_name": "run", "work_dir": "runs"}
    options |= {"save_checkpoints": True, "pl_trainer_kwargs": {"callbacks": [Callback()]}}
    monkeypatch.setattr(selection, "REFIT_SHARE", 1)
    with monkeypatch.context() as dying, pytest.raises(MemoryError):
        dying.setattr(Callback, "on_train_epoch_end", die_in_the_refit)
        fitted(frame, **options, **place)
    resumed = FreEformerModel.load_from_checkpoint(best=False, **place)
    resumed.fit(ts(frame), verbose=False)
    assert 1 < resumed.network.output.widening == pytest.approx(expected)


def test_quantiles_are_those_of_a_skewed_noise():
    levels = [0.02, 0.1, 0.5, 0.9, 0.98]
    found = parameters(1000 + 10 * EXPONENTIAL, likelihoods.QuantileRegression(levels))
    assert list(found.values())[1:4] == pytest.approx(
        1000 - 10 * np.log1p(-np.array(levels[1:4])), abs=2
    )


def test_quantiles_never_cross_whatever_the_weights():
    import torch

    trained = fitted(likelihood=likelihoods.QuantileRegression())
    torch.nn.init.normal_(trained.network.head.weight, std=10)
    values = trained.predict(6, predict_likelihood_parameters=True).values().reshape(6, 3, -1)
    assert (np.diff(values) >= 0).all()


def test_parameters_follow_reordered_columns():
    trained = fitted(likelihood=likelihoods.GaussianLikelihood())
    reordered = trained.predict(6, ts(waves()[["c", "a", "b"]]), predict_likelihood_parameters=True)
    assert list(reordered.components[:2]) == ["c_mu", "c_sigma"]
    assert (
        reordered
        == trained.predict(6, predict_likelihood_parameters=True)[list(reordered.components)]
    )


@pytest.mark.parametrize("n", [4, 15])
@pytest.mark.parametrize("likelihood", [None, likelihoods.LaplaceLikelihood()])
def test_samples_vary_stay_with_their_series_and_follow_the_seed(n, likelihood):
    trained = fitted(likelihood=likelihood, dropout=0.5)
    series = [ts(waves()), ts(1000 * waves())]
    options = {"num_samples": 50, "mc_dropout": likelihood is None, "random_state": 1}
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
