import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Callback
from synthetic import fitted, ts, waves

from freeformer_forecast import PAPER, FreEformerModel
from freeformer_forecast.training import shocks
from freeformer_forecast.training.windows import Batch


def shocked(windows, share=1.0, seed=0):
    batch = Batch(torch.from_numpy(windows))
    return shocks.with_shocks(batch, share, np.random.default_rng(seed)).past_target.numpy()


@given(st.integers(1, 60), st.integers(1, 4), st.integers(0, 99))
def test_a_shock_is_one_stretch_that_has_ended_and_spares_gaps(lookback, width, seed):
    rng = np.random.default_rng(seed)
    windows = rng.normal(size=(20, lookback, width)).astype("float32")
    windows[rng.random(windows.shape) < 0.1] = np.nan
    before = windows.copy()
    after = shocked(windows, seed=seed)
    np.testing.assert_array_equal(windows, before)
    assert after.dtype == before.dtype and (np.isnan(after) == np.isnan(before)).all()
    for changed in (np.abs(after - before) > 0).any(-1):
        steps = np.flatnonzero(changed)
        assert not len(steps) or (steps[-1] < 0.85 * lookback and np.ptp(steps) < lookback / 3)


def test_the_share_is_kept_at_any_scale_and_a_constant_stays():
    windows = np.random.default_rng(1).normal(size=(2000, 96, 9))
    windows[..., 0] = 0.1
    after = shocked(windows, 0.25)
    assert (after != windows).any((1, 2)).mean() == pytest.approx(0.25, abs=0.03)
    assert (after[..., 0] == 0.1).all()
    np.testing.assert_allclose(shocked(1e9 + 3 * windows, 0.25), 1e9 + 3 * after, rtol=1e-14)


class Inputs(Callback):
    def __init__(self):
        self.trained, self.validated, self.targets = set(), set(), set()

    def on_train_batch_start(self, trainer, module, batch, *_):
        self.trained.update(batch.past_target.flatten().tolist())
        self.targets.update(batch.future_target.flatten().tolist())

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.validated.update(batch.past_target.flatten().tolist())


@pytest.mark.parametrize(
    ("options", "is_shocked"),
    [({}, True), ({"dropout": 0}, False), (PAPER | {"d_model": 8, "n_epochs": 1}, False)],
)
def test_only_the_default_recipes_training_inputs_are_shocked(options, is_shocked):
    seen, real = Inputs(), set(waves().to_numpy().ravel())
    fitted(fit={"val_series": ts(waves())}, pl_trainer_kwargs={"callbacks": [seen]}, **options)
    assert bool(seen.trained - real) == is_shocked
    assert seen.validated and seen.validated | seen.targets <= real


def test_an_outage_in_the_look_back_hurts_the_forecast_less(monkeypatch):
    frame = waves(900, period=24, noise=0.3)
    frame += 0.05 * np.random.default_rng(1).normal(size=frame.shape).cumsum(0)
    with_outages = [frame[:end].copy() for end in range(700, 876, 5)]
    for one in with_outages:
        one.iloc[-50:-30] -= 3
    truth = [frame[len(one) : len(one) + 24].to_numpy() for one in with_outages]

    def error():
        trained = FreEformerModel(96, 24, random_state=0).fit(ts(frame[:700]), verbose=False)
        forecasts = trained.predict(24, [ts(one) for one in with_outages])
        return np.abs(np.array([one.values() for one in forecasts]) - truth).mean()

    with_shocks = error()
    monkeypatch.setattr(shocks, "SHARE_OF_WINDOWS", 0)
    assert with_shocks < 0.9 * error()
