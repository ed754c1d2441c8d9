import signal

import numpy as np
import pandas as pd
import pytest
import torch
from darts.metrics import mae
from darts.utils.data import SequentialTorchTrainingDataset
from processes import run_python
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loggers import CSVLogger
from synthetic import assert_same, fitted, model, ts, waves
from torchmetrics import MeanAbsoluteError

from freeformer_forecast import PAPER, FreEformerModel


class Watch(Callback):
    def __init__(self):
        self.rates, self.validated, self.last_targets = [], [], set()

    def on_train_epoch_start(self, trainer, module):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_start(self, trainer, module, batch, index):
        self.last_targets.update(batch.future_target[:, -1, 0].tolist())

    def on_validation_end(self, trainer, module):
        weights = module.network.head.weight.clone()
        self.validated.append((float(trainer.callback_metrics["val_loss"]), weights))


def watched(frame=None, fit=None, **options):
    watch = Watch()
    return fitted(frame, fit=fit, pl_trainer_kwargs={"callbacks": [watch]}, **options), watch


@pytest.mark.parametrize("rows", [144, 3000])
def test_the_defaults_learn_with_nothing_else_set(rows):
    frame = 1000 * waves(rows + 12, period=10)
    trained = FreEformerModel(48, random_state=0).fit(ts(frame[:rows]), verbose=False)
    assert trained.output_chunk_length == 12
    assert np.abs(trained.predict(12).values() - frame[rows:].to_numpy()).mean() < 130


def test_the_defaults_do_not_overfit_noise():
    frame = waves(900, period=1, noise=1)
    trained = FreEformerModel(48, 12, random_state=0).fit(ts(frame[:300]), verbose=False)
    options = {"start": frame.index[300], "forecast_horizon": 12, "retrain": False}
    error = trained.backtest(ts(frame), metric=mae, **options)
    assert error < 1.08 * np.sqrt(2 / np.pi)


def test_the_newest_rows_are_held_out_and_then_trained_on():
    frame = waves(300)
    trained, watch = watched(frame, n_epochs=None)
    assert len(watch.validated) > 3
    assert frame["a"].iloc[-1] in watch.last_targets
    assert trained.predict(1).start_time() == frame.index[-1] + frame.index.freq


def test_a_validation_series_picks_the_weights_and_is_not_trained_on():
    validation = waves(80, seed=5, period=7)
    trained, watch = watched(fit={"val_series": ts(validation)}, n_epochs=6)
    assert len(watch.validated) == 6
    assert torch.equal(
        trained.network.head.weight, min(watch.validated, key=lambda seen: seen[0])[1].cpu()
    )
    assert not watch.last_targets & set(validation["a"])


@pytest.mark.parametrize(
    ("options", "fit"),
    [
        ({"n_epochs": 3}, {}),
        ({"n_epochs": None}, {"epochs": 3}),
        ({"n_epochs": None, "pl_trainer_kwargs": {"max_epochs": 3}}, {}),
    ],
)
def test_an_epoch_count_means_whole_passes(options, fit):
    trained = fitted(fit=fit, **options)
    assert (trained.epochs_trained, trained.trainer.global_step) == (3, 3 * 6)


def test_the_paper_recipe_halves_the_rate_after_the_second_epoch():
    trained, watch = watched(**PAPER | {"d_model": 8, "d_ff": 8, "n_epochs": 4})
    assert watch.rates == pytest.approx([1e-4, 1e-4, 5e-5, 2.5e-5])
    assert trained.network.linear_path is None and trained.network.calendar is None


@pytest.mark.parametrize("optimiser", [None, torch.optim.SGD])
def test_the_users_optimiser_and_scheduler_are_used(optimiser):
    trained, watch = watched(
        n_epochs=3,
        optimizer_cls=optimiser,
        optimizer_kwargs={"lr": 0.01},
        lr_scheduler_cls=torch.optim.lr_scheduler.ExponentialLR,
        lr_scheduler_kwargs={"gamma": 0.1},
    )
    assert type(trained.trainer.optimizers[0]) is (optimiser or torch.optim.AdamW)
    assert watch.rates == pytest.approx([1e-2, 1e-3, 1e-4])


def test_the_users_loss_decides_between_mean_and_median():
    frame = (
        waves(1500, "a", period=1, noise=0)
        + np.random.default_rng(0).exponential(size=(1500, 1)) ** 2
    )
    levels = [
        fitted(frame, loss_fn=loss, n_epochs=4)
        .historical_forecasts(ts(frame), retrain=False)
        .values()
        .mean()
        for loss in (torch.nn.L1Loss(), torch.nn.MSELoss())
    ]
    assert levels == pytest.approx([frame["a"].median(), frame["a"].mean()], abs=0.6)


def test_the_users_trainer_runs_and_is_handed_back_as_it_was():
    trainer = Trainer(
        max_steps=5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        accelerator="cpu",
    )
    callbacks = list(trainer.callbacks)
    trained = fitted(fit={"trainer": trainer}, n_epochs=None)
    assert trainer.global_step == 5 and trainer.callbacks == callbacks
    assert_same(trained.predict(9, trainer=trainer), trained.predict(9))


def test_early_stopping_needs_no_validation_series():
    stopper = EarlyStopping("val_loss", min_delta=100, patience=1)
    assert fitted(n_epochs=None, pl_trainer_kwargs={"callbacks": [stopper]}).epochs_trained == 2


def test_a_logger_gets_the_losses_and_the_metrics(tmp_path):
    logger = CSVLogger(tmp_path)
    trained = fitted(
        fit={"val_series": ts(100 * waves(seed=1))},
        torch_metrics=MeanAbsoluteError(),
        pl_trainer_kwargs={"logger": logger, "log_every_n_steps": 1},
    )
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert logged["train_loss"].count() == 6 and logged["val_loss"].count() == 1
    assert 5 < logged["val_MeanAbsoluteError"].max() < 50
    trained.save("logged.pt")
    assert_same(FreEformerModel.load("logged.pt").predict(3), trained.predict(3))


def test_zero_weights_hide_corrupt_targets():
    frame = waves(400, "a")
    weight = ts(frame * 0 + (np.arange(400) < 394)[:, None])
    forecasts = []
    for order in (1, -1):
        # The same values in another order leave the series' scale unchanged.
        frame.iloc[394:, 0] = np.arange(6.0)[::order]
        trained = fitted(frame, fit={"sample_weight": weight}, calendar=False)
        forecasts.append(trained.predict(6, ts(frame[:300])))
    assert_same(*forecasts, 1e-5)


@pytest.mark.parametrize("loss", [None, torch.nn.MSELoss()])
def test_named_sample_weights_change_the_fit(loss):
    weighted = fitted(fit={"sample_weight": "exponential"}, loss_fn=loss)
    assert weighted.predict(3) != fitted(loss_fn=loss).predict(3)


@pytest.mark.parametrize("stride", [1, 5])
def test_our_samples_are_those_of_darts_dataset(stride):
    series, past, future = (
        ts(waves(60)[10:]),
        ts(waves(70, "pq", seed=1)),
        ts(waves(80, "f", seed=2)[3:]),
    )
    theirs = SequentialTorchTrainingDataset(
        series, past, future, 8, 3, 2, stride, sample_weight="linear"
    )
    ours = model(8, 3, output_chunk_shift=2)._build_train_dataset(
        [series], [past], [future], "linear", None, stride
    )
    assert len(ours) == len(theirs)
    for index in range(len(ours)):
        pairs = zip(
            ours[index].iter_arrays(), theirs[len(ours) - 1 - index].iter_arrays(), strict=True
        )
        for mine, expected in pairs:
            assert_same(mine, np.broadcast_to(expected, mine.shape))


def test_any_darts_dataset_can_be_trained_on():
    frame = waves(306)
    dataset = SequentialTorchTrainingDataset(
        ts(frame[:300]), input_chunk_length=24, output_chunk_length=6
    )
    trained = model().fit_from_dataset(dataset, dataset, verbose=False)
    assert_same(trained.predict(6, ts(frame[:300])).values(), frame[300:], 0.4)


def test_fine_tuning_moves_only_the_unfrozen_weights():
    first = fitted()
    first.save("first.pt")
    tuned = model(enable_finetuning={"unfreeze": ["network.head.*"]})
    tuned.load_weights("first.pt")
    assert_same(tuned.predict(6, ts(waves())), first.predict(6))
    tuned.fit(ts(waves(period=7)), verbose=False)
    pairs = zip(tuned.network.named_parameters(), first.network.parameters(), strict=True)
    assert {name for (name, new), old in pairs if not torch.equal(new, old)} == {
        "head.weight",
        "head.bias",
    }


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_other_precisions_train_to_about_the_same_forecast(precision):
    trained = fitted(pl_trainer_kwargs={"precision": precision, "gradient_clip_val": 10.0})
    assert_same(trained.predict(6), fitted().predict(6), 0.05)
    trained.save("model.pt")
    assert_same(FreEformerModel.load("model.pt").predict(6), trained.predict(6))


def test_compiled_training_equals_eager_training():
    options = {"dropout": 0, "frame": waves(93), "calendar": False}
    torch._dynamo.utils.counters.clear()
    assert_same(
        fitted(torch_compile=True, **options).predict(6), fitted(**options).predict(6), 1e-3
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_the_rate_finder_suggests_a_rate():
    assert (
        model(n_epochs=None).lr_find(ts(waves()), num_training=30, verbose=False).suggestion() > 0
    )


class Interrupt(Callback):
    armed = False

    def on_train_batch_end(self, trainer, *_):
        if self.armed and trainer.global_step == 3:
            signal.raise_signal(signal.SIGINT)


def test_ctrl_c_leaves_the_model_as_it_was():
    interrupt, handler = Interrupt(), signal.signal(signal.SIGINT, signal.default_int_handler)
    trained, new = (model(pl_trainer_kwargs={"callbacks": [interrupt]}) for _ in range(2))
    before = trained.fit(ts(waves()), verbose=False).predict(6)
    interrupt.armed = True
    for one in (trained, new):
        with pytest.raises(KeyboardInterrupt):
            one.fit(ts(waves(250, seed=1)), verbose=False)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert trained.predict(6) == before
    with pytest.raises(ValueError, match=r"must be (fit|provided)"):
        new.predict(6)
    interrupt.armed = False
    assert new.fit(ts(waves()), verbose=False).predict(6) == before


@pytest.mark.parametrize(
    "frame", [waves(20), waves().assign(b=np.inf), waves(columns="abx"), waves(columns="ab")]
)
def test_a_refused_fit_leaves_the_model_as_it_was(frame):
    trained = fitted()
    before = trained.predict(6)
    with pytest.raises(ValueError):
        trained.fit(ts(frame), verbose=False)
    assert trained.predict(6) == before


def test_the_default_run_shows_one_bar_and_writes_nothing(tmp_path):
    code = (
        "import sys; from synthetic import *; frame = waves(); print('START', file=sys.stderr);"
        "FreEformerForecaster(24, verbose=False).fit(frame).update(frame).predict(3);"
        "fitted(); m = FreEformerModel(24).fit(ts(frame), verbose=False); m.predict(9);"
        "m.historical_forecasts(ts(frame), retrain=False);"
        "print('BAR', file=sys.stderr); m.fit(ts(frame))"
    )
    run = run_python("-c", code)
    silent, bar = run.stderr.decode().partition("START\n")[2].split("BAR\n")
    assert (run.stdout, silent, list(tmp_path.iterdir())) == (b"", "", [])
    assert bar.count("\n") == 1 and "Training: 100%" in bar
