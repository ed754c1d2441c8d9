import numpy as np
import torch
from darts.metrics import mae
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Callback
from synthetic import ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.training.search import PATIENCE, Search


@given(st.lists(st.floats(-10, 10), min_size=1, max_size=20))
def test_a_search_waits_out_its_patience_and_stalls_on_a_level_stretch(losses):
    search = Search(losses)
    assert len(losses) > PATIENCE or not search.has_stalled
    for _ in range(max(PATIENCE, len(losses))):
        assert not search.record(min(losses))
    assert search.has_stalled


def test_a_look_back_of_half_the_series_comes_near_the_noise_floor():
    frame = waves(1000, period=24, noise=0.3)
    frame += 0.05 * np.random.default_rng(1).normal(size=frame.shape).cumsum(0)
    trained = FreEformerModel(360, 90, calendar=False, random_state=0)
    trained.fit(ts(frame[:750]), verbose=False)
    options = {"start": frame.index[750], "forecast_horizon": 90, "retrain": False}
    error = trained.backtest(ts(frame), metric=mae, **options)
    # The walk and the noise alone, from a known level and wave.
    floor = np.sqrt(2 / np.pi * (0.3**2 + 0.05**2 * np.arange(1, 91))).mean()
    assert error < 1.25 * floor


class Validated(Callback):
    def __init__(self):
        self.seen = []

    def on_validation_epoch_end(self, trainer, module):
        weight = module.network.linear_path.weight.cpu().clone()
        self.seen.append((float(trainer.callback_metrics["val_loss"]), weight))


def test_the_weights_that_a_search_returns_are_those_that_it_validated_and_checkpointed():
    frame, watch = waves(400, period=17), Validated()
    frame = frame.where(frame < frame.mean(), frame.mean(), axis=1)
    place = {"model_name": "run", "work_dir": "runs"}
    options = {"save_checkpoints": True, "pl_trainer_kwargs": {"callbacks": [watch]}}
    trained = FreEformerModel(12, 12, random_state=0, **options, **place)
    trained.fit(ts(frame[:340]), val_series=ts(frame[340:]), verbose=False)
    loss, weight = min(watch.seen, key=lambda pair: pair[0])
    assert loss < watch.seen[0][0]
    assert torch.equal(trained.network.linear_path.weight, weight)
    loaded = FreEformerModel.load_from_checkpoint(**place, trusted=True)
    assert torch.equal(loaded.network.linear_path.weight, weight)
    assert loaded.network.hedge == trained.network.hedge
