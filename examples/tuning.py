"""Tune the look-back and the width with Optuna, and prune the trials that fall behind."""

import optuna
from darts import TimeSeries
from darts.metrics import wmape
from darts.utils.callbacks import PyTorchLightningPruningCallback
from generated import sites

from freeformer_forecast import FreEformerModel

series = TimeSeries.from_dataframe(sites(40))
SPLIT = 24 * 32


def objective(trial):
    lookback = trial.suggest_categorical("input_chunk_length", [6, 24, 96, 168])
    model = FreEformerModel(
        lookback,
        24,
        d_model=trial.suggest_categorical("d_model", [8, 16, 32]),
        pl_trainer_kwargs={"callbacks": [PyTorchLightningPruningCallback(trial, "val_loss")]},
        random_state=0,
    )
    # Every trial is scored on the same targets, whatever its look-back.
    model.fit(series[:SPLIT], val_series=series[SPLIT - lookback :], verbose=False)
    start = series.time_index[SPLIT]
    return model.backtest(series, start=start, forecast_horizon=24, retrain=False, metric=wmape)


study = optuna.create_study(
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=1),
)
study.optimize(objective, n_trials=8)
print("Best:", study.best_params)
print("Pruned:", len(study.get_trials(states=[optuna.trial.TrialState.PRUNED])))
