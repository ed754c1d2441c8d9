"""Ordinary events and their opposites, drawn at random, under the defaults of both estimators."""

import numpy as np
import pandas as pd
import pytest
from darts import TimeSeries

from freeformer_forecast import FreEformerForecaster, FreEformerModel

DRAWS = [("darts", 0), ("sktime", 1), ("darts", 2)]


@pytest.fixture(params=DRAWS, ids=lambda draw: f"{draw[0]}-{draw[1]}")
def draw(request):
    framework, seed = request.param
    return Draw(framework, seed)


class Draw:
    """A generator, a look-back (given or left to the model) and an estimator to fit."""

    def __init__(self, framework, seed):
        self.framework, self.rng = framework, np.random.default_rng(seed)
        self.lookback = (28, None, 56)[seed % 3]
        self.week = self.rng.uniform(80, 120, 7)

    def weekly(self, rows, noise=2.0):
        clean = self.week[np.arange(rows) % 7]
        return clean, clean + noise * self.rng.normal(size=rows)

    def fit(self, y, X=None, horizon=7, **options):
        """Returns a function of the history, the covariates and the number of steps."""

        def dated(values):
            if values is None:
                return None
            frame = pd.DataFrame(
                values, pd.date_range("2021-01-04", periods=len(values)), dtype=float
            )
            frame = frame.rename(columns=str)
            return TimeSeries.from_dataframe(frame) if self.framework == "darts" else frame

        options |= {"random_state": 0}
        if self.framework == "darts":
            model = FreEformerModel(self.lookback, horizon, **options)
            model.fit(dated(y), future_covariates=dated(X), verbose=False)
            return lambda y, X=None, n=horizon: model.predict(
                n, dated(y), future_covariates=dated(X)
            ).values()[:, 0]
        forecaster = FreEformerForecaster(self.lookback, horizon, verbose=False, **options)
        forecaster.fit(dated(y), None if X is None else dated(X[: len(y)]))

        def forecast(y, X=None, n=horizon):
            known = dated(X)
            forecaster.update(dated(y), None if X is None else known[: len(y)], update_params=False)
            return forecaster.predict(range(1, n + 1), known).to_numpy()[:, 0]

        return forecast


def test_a_spike_or_sentinel_neither_flattens_nor_echoes(draw):
    clean, y = draw.weekly(407)
    y[draw.rng.integers(20, 300)] = draw.rng.choice([-9999, 1e6])
    forecast = draw.fit(y[:400])
    for age in (1, 2, 7, 10, 25):
        spiked = y[:400].copy()
        spiked[-age] = draw.rng.choice([-9999, 3000, 1e6])
        assert np.abs(forecast(spiked) - clean[400:]).mean() < 2.5


def test_a_spike_that_recurs_is_forecast(draw):
    draw.week[draw.rng.integers(7)] = draw.rng.uniform(1000, 5000)
    clean, y = draw.weekly(307)
    np.testing.assert_allclose(draw.fit(y[:300])(y[:300]), clean[300:], rtol=0.08)


def test_a_lasting_shift_is_followed(draw):
    clean, y = draw.weekly(407)
    forecast = draw.fit(y[:400])
    for shift in (-60, 45, 500):
        moved = y[:400] + shift * (np.arange(400) >= 400 - draw.rng.integers(10, 20))
        assert forecast(moved).mean() - clean[400:].mean() == pytest.approx(shift, rel=0.15)


def test_a_series_keeps_its_sign_unless_it_has_been_negative(draw):
    falling = np.r_[np.full(100, 60.0), np.linspace(60, 0.5, 100)] + draw.rng.uniform(0, 0.2, 200)
    options = {"horizon": 28, "effort": "quick"}
    assert draw.fit(falling, **options)(falling).min() == 0
    assert draw.fit(falling, bounds=None, **options)(falling).min() < -3
    assert draw.fit(falling, bounds=(-2, 100), **options)(falling).min() == -2
    once_negative = np.r_[-1, falling[1:]]
    assert draw.fit(once_negative, **options)(once_negative).min() < -3


def test_rolled_growth_is_damped(draw):
    time = np.arange(400)
    levelling = 100 / (1 + np.exp((draw.rng.uniform(330, 350) - time) / 20))
    assert 70 < draw.fit(levelling, horizon=12)(levelling, n=300)[-1] < 170
    line = 50 + time + draw.rng.normal(size=400)
    rolled = draw.fit(line, horizon=12, effort="quick")(line, n=3000)
    assert rolled[23] == pytest.approx(473, abs=8) and rolled.max() < 700


def test_a_rare_flag_has_its_whole_effect_whatever_the_look_back_held(draw):
    flag, size = (draw.rng.random(907) < 1 / 80) * 1.0, draw.rng.choice([-40, 50, 300])
    flag[-70:] = 0
    clean, calm = draw.weekly(907, 1)
    forecast = draw.fit((calm + size * flag)[:900], flag)
    for earlier in (0, 1):
        flag[903], flag[890] = 1, earlier
        effect = forecast((calm + size * flag)[:900], flag) - clean[900:]
        assert effect[3] == pytest.approx(size, rel=0.08)
        assert np.abs(np.delete(effect, 3)).max() < 3


def test_a_closure_sells_nothing(draw):
    is_open = (draw.rng.random(407) > 0.06) * 1.0
    is_open[-70:], is_open[[401, 405]] = 1, 0
    clean, y = draw.weekly(407)
    y = y * is_open * (1 + np.arange(407) / 400)
    forecast = draw.fit(y[:400], is_open)(y[:400], is_open)
    np.testing.assert_allclose(forecast, 2 * clean[400:] * is_open[400:], atol=8)


def test_a_planned_price_change_has_its_whole_effect(draw):
    price = 10 + np.repeat(draw.rng.normal(size=21).cumsum(), 35)[:707]
    slope = draw.rng.uniform(5, 15)
    y = 300 - slope * price + draw.rng.normal(size=707) / 2
    forecast = draw.fit(y[:700], price)
    price[700:] = price[699] + 2
    effect = forecast(y[:700], price).mean() - (300 - slope * price[699])
    assert effect == pytest.approx(-2 * slope, rel=0.1)


def test_covariates_that_are_noise_cost_under_two_percent(draw):
    _, y = draw.weekly(640)
    y += draw.rng.normal(size=640).cumsum()
    noise = np.column_stack([draw.rng.normal(size=(640, 3)), draw.rng.normal(size=640).cumsum()])
    errors = []
    for X in (None, noise):
        forecast = draw.fit(y[:400], X)
        misses = [forecast(y[:end], X) - y[end : end + 7] for end in range(400, 633, 8)]
        errors.append(np.abs(misses).mean())
    assert errors[1] < 1.02 * errors[0]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_promotion_acts_at_each_series_own_size(seed):
    rng, days = np.random.default_rng(seed), pd.date_range("2022-01-03", periods=207)
    sizes, flags = 10 ** rng.uniform(0, 4, 13), (rng.random((13, 207)) < 0.05) * 1.0
    flags[:, 150:], flags[:, 203] = 0, 1
    values = sizes[:, None] * (1 + 0.8 * flags) * (1 + 0.03 * rng.normal(size=flags.shape))
    series, known = (
        [TimeSeries.from_times_and_values(days[: rows.shape[1]], row) for row in rows]
        for rows in (values[:, :200], flags)
    )
    model = FreEformerModel(28, 7, random_state=0)
    model.fit(series[:-1], future_covariates=known[:-1], verbose=False)
    forecasts = np.array([one.values()[:, 0] for one in model.predict(7, series, None, known)])
    np.testing.assert_allclose(forecasts / sizes[:, None], 1 + 0.8 * flags[:, 200:], rtol=0.08)
    assert model.summary().effect is not None
