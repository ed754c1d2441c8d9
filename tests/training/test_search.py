import numpy as np
import pytest
import torch
from darts.metrics import mae
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Callback
from synthetic import ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.search import MIRRORED_EPOCHS, PATIENCE, Search


def run(losses, toll=0.01):
    """Feed the start's loss and then each epoch's, until the search stalls."""
    search = Search(is_mirroring=True, toll=toll)
    search.record(losses[0])
    for done, loss in enumerate(losses[1:], 1):
        search.record(loss)
        search.end_mirroring_if_due(done)
        if search.has_stalled:
            break
    return search


@given(st.lists(st.floats(-10, 10), min_size=20, max_size=20))
def test_plain_windows_always_get_their_turn(losses):
    search = run(losses)
    assert 0 < search.n_mirrored_losses <= MIRRORED_EPOCHS + 1
    assert len(search.losses) >= search.n_mirrored_losses + PATIENCE


@pytest.mark.parametrize(("plain_loss", "mirrored_wins"), [(0.895, True), (0.85, False)])
def test_plain_weights_must_beat_the_toll_and_the_refit_follows_the_winner(
    plain_loss, mirrored_wins
):
    search = run([1, 0.9, 0.91, 0.91, *[plain_loss] * 9])
    assert search.best_epochs == (1 if mirrored_wins else 4)
    search.start_refit(9)
    search.end_mirroring_if_due(10)
    assert search.is_mirroring == mirrored_wins


def test_mirroring_negates_a_drift_for_about_half_the_training_windows():
    torch.manual_seed(0)
    network = FreEformer(2, 8, 1, dropout=0)
    with torch.no_grad():
        network.head.weight.zero_()
        network.head.bias.fill_(1)
    network.mirrors = True
    window = torch.tensor([1.0, -1]).repeat(4)[:, None].expand(1000, 8, 2)
    drift = network(window).detach().round()
    assert drift.unique().tolist() == [-1, 1] and abs(drift.mean()) < 0.1
    assert (network.eval()(window) > 0).all()


class Stages(Callback):
    def __init__(self):
        self.mirrored = []

    def on_train_batch_start(self, trainer, module, *_):
        self.mirrored.append(module.network.mirrors)


def test_only_a_first_fit_mirrors_and_only_for_a_while():
    series = ts(waves(800))
    stages = Stages()
    trained = FreEformerModel(48, 48, random_state=0, pl_trainer_kwargs={"callbacks": [stages]})
    trained.fit(series, verbose=False)
    assert stages.mirrored[0] and not all(stages.mirrored) and not trained.network.mirrors
    stages.mirrored.clear()
    trained.fit(series, verbose=False)
    assert stages.mirrored and not any(stages.mirrored)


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


def test_a_run_that_dies_while_mirroring_resumes_mirroring(monkeypatch):
    def die(self, trainer, *_):
        if trainer.current_epoch == 1:
            raise MemoryError

    series, place = ts(waves(700)), {"model_name": "run", "work_dir": "runs"}
    options = {"save_checkpoints": True, "pl_trainer_kwargs": {"callbacks": [Callback()]}}
    with monkeypatch.context() as dying, pytest.raises(MemoryError):
        dying.setattr(Callback, "on_train_batch_end", die)
        FreEformerModel(48, 48, random_state=0, **options, **place).fit(series, verbose=False)
    resumed, mirrored = FreEformerModel.load_from_checkpoint(best=False, **place), []
    resumed.network.register_forward_hook(
        lambda network, *_: mirrored.append(network.mirrors) if network.training else None
    )
    resumed.fit(series, verbose=False)
    assert mirrored[0] and not resumed.network.mirrors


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
