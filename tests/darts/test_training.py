import copy
import signal
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from darts.metrics import mae
from darts.utils.data import SequentialTorchTrainingDataset
from darts.utils.likelihood_models import GaussianLikelihood
from processes import run_python
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, EMAWeightAveraging, StochasticWeightAveraging
from pytorch_lightning.loggers import CSVLogger
from synthetic import assert_same, events, fitted, model, ringing, ts, waves
from torchmetrics import MeanAbsoluteError

from freeformer_forecast import PAPER, FreEformerModel
from freeformer_forecast.darts.training_data import TrainingSet


def targets(batch):
    values = batch.future_target
    return values[~values.isnan()].tolist()


class Watch(Callback):
    def __init__(self):
        self.rates, self.validated, self.trained_on, self.validated_on = [], [], set(), set()

    def on_train_epoch_start(self, trainer, module):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_start(self, trainer, module, batch, index):
        self.trained_on.update(targets(batch))

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.validated_on.update(targets(batch))

    def on_validation_epoch_end(self, trainer, module):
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


def test_the_paper_recipe_halves_the_rate_after_the_second_epoch():
    trained, watch = watched(**PAPER | {"d_model": 8, "d_ff": 8, "n_epochs": 4})
    assert watch.rates == pytest.approx([1e-4, 1e-4, 5e-5, 2.5e-5])
    assert not trained.summary().cycles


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


@pytest.mark.parametrize(
    ("loss", "statistic"), [(torch.nn.L1Loss(), np.median), (torch.nn.MSELoss(), np.mean)]
)
def test_the_users_loss_decides_between_mean_and_median(loss, statistic):
    # Over several draws, since one large held-out value moves a mean far.
    misses = []
    for draw in np.random.default_rng(0).exponential(size=(3, 1500, 1)):
        frame = waves(1500, "a", period=1, noise=0) + draw**2
        trained = fitted(frame, loss_fn=loss)
        forecasts = trained.historical_forecasts(ts(frame), retrain=False)
        misses.append(abs(forecasts.values().mean() - statistic(frame["a"])))
    assert np.mean(misses) < 0.35

    trained.save("model.pt")
    other = model(loss_fn=loss)
    other.load_weights("model.pt")
    assert other.predict(6, ts(frame)) == trained.predict(6)


def test_the_users_trainer_runs_and_is_handed_back_as_it_was():
    trainer = Trainer(
        max_steps=5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        accelerator="cpu",
    )
    callbacks = list(trainer.callbacks)
    trained = fitted(fit={"trainer": trainer})
    assert trainer.global_step == 5 and trainer.callbacks == callbacks
    assert_same(trained.predict(9, trainer=trainer), trained.predict(9))


def test_a_logger_gets_the_losses_and_the_metrics(tmp_path):
    logger = CSVLogger(tmp_path)
    trained = fitted(
        fit={"val_series": ts(100 * waves(seed=1))},
        torch_metrics=MeanAbsoluteError(),
        n_epochs=2,
        pl_trainer_kwargs={"logger": logger, "log_every_n_steps": 1},
    )
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert logged["train_loss"].count() == trained.summary().steps
    assert logged["val_loss"].count() == logged["train_MeanAbsoluteError"].count() == 2
    assert 5 < logged["val_MeanAbsoluteError"].max() < 50
    trained.save("logged.pt")
    assert_same(FreEformerModel.load("logged.pt").predict(3), trained.predict(3))


@pytest.mark.parametrize("validates", [True, False])
def test_any_darts_dataset_can_be_trained_on(validates):
    frame = waves(306)
    dataset = SequentialTorchTrainingDataset(
        ts(frame[:300]), input_chunk_length=24, output_chunk_length=6
    )
    trained = model(None, pretrained=False).fit_from_dataset(
        dataset, dataset if validates else None, verbose=False
    )
    assert trained.input_chunk_length == 24 and trained.summary().steps
    assert_same(trained.predict(6, ts(frame[:300])).values(), frame[300:], 0.4)


def test_fine_tuning_moves_only_the_unfrozen_weights():
    first = fitted()
    first.save("first.pt")
    tuned = model(enable_finetuning={"unfreeze": ["network.head.*"]}, n_epochs=1)
    tuned.load_weights("first.pt")
    assert_same(tuned.predict(6, ts(waves())), first.predict(6))
    tuned.fit(ts(waves(period=7)), verbose=False)
    pairs = zip(tuned.network.named_parameters(), first.network.parameters(), strict=True)
    moved = {name for (name, new), old in pairs if not torch.equal(new, old)}
    assert "head.weight" in moved and all(name.startswith("head.") for name in moved)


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
    "frame", [waves(1), waves().assign(b=np.inf), waves().assign(d=1.0, e=np.nan)]
)
def test_a_refused_fit_leaves_the_model_as_it_was(frame):
    trained = fitted(effort="quick")
    before, facts = trained.predict(6), copy.deepcopy(trained.model.facts)
    with pytest.raises(ValueError):
        trained.fit(ts(frame), verbose=False)
    assert trained.predict(6) == before and trained.model.facts == facts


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


def datasets(untrained, series, **options):
    return untrained._setup_for_fit_from_dataset(series, **options)[1]


def error_on(trained, frame):
    options = {"forecast_horizon": 6, "retrain": False, "stride": 3}
    return trained.backtest(ts(frame), metric=mae, **options)


UNTRAINED = {"pretrained": False}


def test_val_loss_is_never_logged_on_rows_that_were_trained_on():
    frame = ringing(300)
    trained, watch = watched(frame, **UNTRAINED)
    assert len(watch.validated) > 3 and trained.summary().refit_steps
    assert frame["a"].iloc[-1] in watch.validated_on
    assert not watch.validated_on & watch.trained_on


def test_a_validation_series_picks_the_weights_and_is_not_trained_on():
    validation = waves(80, seed=5, period=11)
    trained, watch = watched(fit={"val_series": ts(validation)}, n_epochs=6, **UNTRAINED)
    assert len(watch.validated) == 6 and not trained.summary().refit_steps
    assert torch.equal(
        trained.network.head.weight, min(watch.validated, key=lambda seen: seen[0])[1].cpu()
    )
    assert watch.validated_on == set(validation[24:].to_numpy().ravel())
    assert not watch.trained_on & watch.validated_on


def test_a_validation_series_cannot_bring_new_columns():
    with pytest.raises(ValueError, match=r"`val_series` has the columns \['d'\]"):
        fitted(fit={"val_series": ts(waves(columns="abcd"))})


@pytest.mark.parametrize(
    ("options", "fit"),
    [({"n_epochs": 2}, {}), ({}, {"epochs": 2}), ({"pl_trainer_kwargs": {"max_epochs": 2}}, {})],
)
def test_an_epoch_count_means_whole_passes_in_each_fit(options, fit):
    trained = model(batch_size=32, **UNTRAINED, **options)
    n_windows = len(datasets(model(), ts(waves()))["train_dataset"])
    errors = []
    for _ in range(2):
        trained.fit(ts(ringing()), verbose=False, **fit)
        assert (trained.epochs_trained, trained.summary().steps) == (2, 2 * -(-n_windows // 32))
        errors.append(error_on(trained, ringing()))
    assert errors[1] < errors[0]


@pytest.mark.parametrize(
    "options",
    [
        {"n_epochs": 2},
        {"batch_size": 16},
        {"loss_fn": torch.nn.HuberLoss()},
        {"likelihood": GaussianLikelihood()},
        {"pl_trainer_kwargs": {"max_steps": 12}},
        {"pl_trainer_kwargs": {"callbacks": [EarlyStopping("val_loss", 100, patience=1)]}},
    ],
    ids=["epochs", "batch", "loss", "likelihood", "steps", "early stopping"],
)
def test_a_setting_leaves_the_cycles_the_calibration_and_the_refit_on(options):
    trained = fitted(ringing(), **UNTRAINED, **options)
    summary = trained.summary()
    assert summary.cycles and summary.held_out_error and summary.refit_steps
    assert trained.network.calibration.evidence > 0


def test_a_likelihood_changes_no_weight():
    plain, other = (
        fitted(ringing(), likelihood=one).network for one in (None, GaussianLikelihood())
    )
    torch.testing.assert_close(
        plain.state_dict(), other.state_dict(), rtol=0, atol=0, equal_nan=True
    )


def test_after_early_stopping_the_newest_rows_are_still_learned():
    frame = ringing(300)
    shuffled = frame.copy()
    # The last rows are only ever targets, and their order changes no statistic.
    shuffled.iloc[-2:] = frame.to_numpy()[[-1, -2]]
    weights = []
    for one in (frame, shuffled):
        stopper = {"callbacks": [EarlyStopping("val_loss", min_delta=100, patience=1)]}
        trained = fitted(one, pl_trainer_kwargs=stopper, calendar=False, **UNTRAINED)
        assert trained.epochs_trained == 2
        weights.append(trained.network.head.weight)
    assert not torch.equal(*weights)


@pytest.mark.parametrize("kind", ["EMA", "SWA"])
def test_lightnings_own_weight_averaging_is_kept(kind):
    averager = (
        EMAWeightAveraging(decay=0.9)
        if kind == "EMA"
        else StochasticWeightAveraging(1e-3, swa_epoch_start=1, annealing_epochs=1)
    )
    options = {"n_epochs": 3, **UNTRAINED}
    trained = fitted(pl_trainer_kwargs={"callbacks": [averager]}, **options)
    average = getattr(averager._average_model, "module", averager._average_model)
    assert all(map(torch.equal, trained.model.parameters(), average.parameters(), strict=True))
    assert torch.equal(trained.network.steps, torch.arange(1, 7))
    assert error_on(trained, waves(seed=1)) < 1.5 * error_on(fitted(**options), waves(seed=1))


@pytest.mark.parametrize("loss", [None, torch.nn.MSELoss()])
def test_zero_weights_hide_corrupt_targets_from_training_and_from_val_loss(loss):
    frame = waves(400, "a")
    weight = ts(frame * 0 + (np.arange(400) < 394)[:, None])
    runs = []
    for size in (0, 1000):
        frame.iloc[-1, 0] = 10 + size
        runs.append(watched(frame, {"sample_weight": weight}, loss_fn=loss, n_epochs=2))
    assert_same(*(trained.predict(6, ts(frame[:300])) for trained, _ in runs), 1e-5)
    assert_same(*([loss for loss, _ in watch.validated] for _, watch in runs), 1e-6)


@pytest.mark.parametrize(("stride", "most"), [(1, None), (5, None), (3, 4)])
def test_our_whole_windows_are_the_samples_of_darts_dataset(stride, most):
    series, past, future = (
        ts(waves(60)[10:]),
        ts(waves(70, "pq", seed=1)),
        ts(waves(80, "f", seed=2)[3:]),
    )
    options = {"past_covariates": past, "future_covariates": future, "sample_weight": "linear"}
    options |= {"stride": stride, "max_samples_per_ts": most}
    theirs = SequentialTorchTrainingDataset(
        series, input_chunk_length=8, output_chunk_length=3, output_chunk_shift=2, **options
    )
    untrained = model(8, 3, output_chunk_shift=2, additions=stride > 1)
    ours = datasets(untrained, series, **options)["train_dataset"]
    assert isinstance(ours, TrainingSet) and len(ours) == len(theirs)
    for index in range(len(ours)):
        pairs = zip(
            ours[index].iter_arrays(), theirs[len(ours) - 1 - index].iter_arrays(), strict=True
        )
        for mine, expected in pairs:
            assert_same(mine, np.broadcast_to(expected, mine.shape))


def test_a_few_samples_of_a_long_series_still_train():
    trained, watch = watched(waves(1000), {"max_samples_per_ts": 60}, dropout=0)
    assert trained.summary().steps and watch.validated
    assert watch.trained_on <= set(waves(1000)[-66:].to_numpy().ravel())


def test_the_training_set_can_be_read_during_a_fit():
    class Peek(Callback):
        def on_train_start(self, trainer, module):
            self.batch = trainer.train_dataloader.dataset[0]

    peek = Peek()
    fitted(n_epochs=1, pl_trainer_kwargs={"callbacks": [peek]})
    assert peek.batch.inputs.past_target.shape == (1, 24, 3)


def test_overfit_batches_repeats_the_same_windows():
    watch, settings = Watch(), {"overfit_batches": 2, "max_epochs": 3}
    trained = fitted(batch_size=1, pl_trainer_kwargs=settings | {"callbacks": [watch]})
    assert trained.summary().steps == 6 and len(watch.trained_on) <= 2 * 6 * 3


@pytest.fixture(scope="module")
def usual():
    return fitted(n_epochs=2, dropout=0).predict(6)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"barebones": True}, 0),
        ({"num_sanity_val_steps": 2}, 0),
        ({"limit_val_batches": 1}, 0),
        ({"precision": "bf16-mixed", "gradient_clip_val": 10.0}, 0.05),
        ({"precision": "64-true"}, 0.05),
    ],
    ids=str,
)
def test_other_trainer_settings_give_the_same_forecast(usual, settings, tolerance):
    trained = fitted(n_epochs=2, dropout=0, pl_trainer_kwargs=settings)
    assert_same(trained.predict(6), usual, tolerance)
    trained.save("model.pt")
    assert_same(FreEformerModel.load("model.pt").predict(6), trained.predict(6))


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_a_trainer_that_would_cast_the_network_is_refused(precision):
    trainer = Trainer(precision=precision, accelerator="cpu", logger=False)
    with pytest.raises(ValueError, match="`precision`"):
        fitted(fit={"trainer": trainer})


def test_dataloader_options_apply_or_are_refused(usual):
    options = {"n_epochs": 2, "dropout": 0}
    loading = {"num_workers": 1, "drop_last": True}
    assert_same(fitted(fit={"dataloader_kwargs": loading}, **options).predict(6), usual)
    in_order = {"shuffle": False, "batch_size": 1}
    watch = Watch()
    fitted(
        fit={"dataloader_kwargs": in_order},
        dropout=0,
        pl_trainer_kwargs={"callbacks": [watch], "max_steps": 3},
    )
    assert watch.trained_on == set(waves()[24:32].to_numpy().ravel())
    with pytest.raises(ValueError, match="cannot hold"):
        fitted(fit={"dataloader_kwargs": {"sampler": [0]}})


def test_a_float64_default_dtype_gives_as_good_a_model():
    y, flags = events(300)
    torch.set_default_dtype(torch.float64)
    try:
        trained = model().fit(ts(y[:294]), ts(flags), ts(flags), verbose=False)
        point, paths = trained.predict(6), trained.predict(6, num_samples=9)
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(point.values(), y[294:], 0.4)
    assert_same(paths.all_values().mean(-1), y[294:], 0.5)


def test_compiled_training_equals_eager_training(monkeypatch, usual):
    # Tracing is what can fail. The C++ compiler would take minutes more.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    torch._dynamo.utils.counters.clear()
    trained = fitted(torch_compile=True, n_epochs=2, dropout=0)
    assert_same(trained.predict(6), usual, 1e-3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_the_rate_finder_suggests_a_rate_that_trains_and_changes_nothing(usual):
    untrained = model(n_epochs=2, dropout=0)
    found = untrained.lr_find(ts(ringing()), min_lr=1e-5, num_training=40, verbose=False)
    assert 1e-4 < found.suggestion() < 0.1 and not untrained.model_created
    assert untrained.fit(ts(waves()), verbose=False).predict(6) == usual


def test_the_batch_size_finder_works_for_both_methods():
    series, known = ts(waves()), {"future_covariates": ts(waves(230, "f"))}
    trained = model(effort="quick")
    options = {"max_trials": 3, "steps_per_trial": 1, "verbose": False, **known}
    assert trained.scale_batch_size(series, **options) == trained.batch_size == 8
    before = trained.fit(series, **known, verbose=False).predict(9)
    options["future_covariates"] = [known["future_covariates"]] * 20
    size = trained.scale_batch_size([series] * 20, method="predict", n=9, **options)
    assert size == 8 and trained.predict(9) == before


def test_a_later_fit_estimates_the_effects_again():
    y, flags = events(600, share=0.1)
    trained = model().fit(ts(y), future_covariates=ts(flags), verbose=False)
    trained.fit(ts(y - 10 * flags.to_numpy()), future_covariates=ts(flags), verbose=False)
    calm, quiet = ts(waves(24, "y")), waves(30, ["flag"]) * 0
    flagged = quiet.copy()
    flagged.iloc[26] = 1
    without, with_flag = (trained.predict(6, calm, None, ts(x)) for x in (quiet, flagged))
    assert (with_flag - without).values()[2, 0] == pytest.approx(-5, abs=0.5)


def test_a_later_fit_calibrates_only_on_rows_that_are_new():
    trained = fitted(waves(300), effort="quick")
    before = copy.deepcopy(trained.network.calibration.state_dict())
    trained.fit(ts(waves(300)[50:]), verbose=False)
    torch.testing.assert_close(trained.network.calibration.state_dict(), before, rtol=0, atol=0)
    trained.fit(ts(waves(330)[50:]), verbose=False)
    assert trained.network.calibration.evidence > before["evidence"]


def test_the_summary_tells_what_was_found_and_survives_saving():
    y, flags = events(400, share=0.1)
    known = ts(flags.assign(noise=np.random.default_rng(5).normal(size=400)))
    trained = model(None)
    with pytest.raises(ValueError, match="Call `fit`"):
        trained.summary()
    summary = trained.fit(ts(y), future_covariates=known, verbose=False).summary()
    assert summary.lookback == trained.input_chunk_length and summary.cycles
    assert all(round(steps) % 12 == 0 for steps in summary.cycles.values())
    assert (summary.covariates_used, summary.covariates_ignored) == (["flag"], ["noise"])
    assert summary.held_out_error < summary.seasonal_naive_error and "flag" in str(summary)
    trained.save("model.pt")
    assert FreEformerModel.load("model.pt").summary() == summary
