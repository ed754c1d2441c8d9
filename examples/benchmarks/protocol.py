"""The standard protocol: fit on the training part, steer on validation, score the test windows."""

import argparse
import logging
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import peers
import torch
from numpy.lib.stride_tricks import sliding_window_view
from tasks import Split


def parser(description: str) -> argparse.ArgumentParser:
    """The arguments that every benchmark takes."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", type=Path, help="data folder (default: Darts' data sets)")
    arguments.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments.add_argument("--threads", type=int, default=1)
    return arguments


def start(arguments: argparse.ArgumentParser, *, needs_data: bool = False) -> argparse.Namespace:
    """Parse the command line, set the thread count and silence the peers' logs."""
    args = arguments.parse_args()
    if needs_data and args.data is None:
        arguments.error("this benchmark needs --data FOLDER")
    torch.set_num_threads(args.threads)
    silence()
    return args


def silence() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def report(rows: list[dict], /, **row) -> None:
    """Print a result as it arrives, and keep it."""
    rows.append(row)
    cells = (
        f"{k}={v:.4f}" if isinstance(v, float | np.floating) else f"{k}={v}" for k, v in row.items()
    )
    print(*cells, flush=True)


def timed(call) -> tuple[object, float]:
    started = time.perf_counter()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def build(name: str, data: Split, lookback: int | None, horizon: int, seed: int, **options):
    """An untrained Darts model by its benchmark name. Only ours can choose its own look-back."""
    if name in peers.DARTS_PEERS:
        facts = {"rows": len(data.series), "has_covariates": data.known is not None}
        return peers.darts_peer(name, lookback, horizon, random_state=seed, **facts, **options)
    from freeformer_forecast import PAPER, FreEformerModel

    recipe = {"freeformer": {}, "paper": PAPER}[name]
    return FreEformerModel(lookback, horizon, random_state=seed, **recipe | options)


def fit(model, data: Split, *, use_validation: bool = True, end: int | None = None):
    """Fit on the training part; or, with no validation series, on everything before ``end``.

    A validation series starts a look-back early, so a model that chooses its own gets none.
    """
    arguments = {"future_covariates": data.known, "verbose": False}
    if not use_validation or model.input_chunk_length is None:
        return model.fit(data.series[: end or data.test_start], **arguments)
    validation = data.series[data.train_end - model.input_chunk_length : data.test_start]
    arguments |= {"val_series": validation, "val_future_covariates": data.known}
    return model.fit(data.series[: data.train_end], **arguments)


def backtest(model, data: Split, horizon: int, stride: int = 1, **options) -> np.ndarray:
    """Forecasts for the test part: (windows, horizon, columns), and samples if several."""
    forecasts = model.historical_forecasts(
        data.series,
        future_covariates=data.known,
        start=data.series.time_index[data.test_start],
        forecast_horizon=horizon,
        stride=stride,
        retrain=False,
        last_points_only=False,
        verbose=False,
        **options,
    )
    values = np.stack([forecast.all_values(copy=False) for forecast in forecasts])
    return values if values.shape[-1] > 1 else values[..., 0]


def test_windows(data: Split, horizon: int, stride: int = 1) -> np.ndarray:
    """What happened in the test part: (windows, horizon, variates)."""
    values = data.series.values(copy=False)[data.test_start :]
    return sliding_window_view(values, horizon, axis=0)[::stride].swapaxes(1, 2)


def errors(forecasts: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    if forecasts.shape != truth.shape:
        raise RuntimeError(f"Expected forecasts of shape {truth.shape}, got {forecasts.shape}.")
    error = forecasts - truth
    return {
        "mse": float(np.square(error).mean(dtype=float)),
        "mae": float(np.abs(error).mean(dtype=float)),
    }


def seasonal_naive(data: Split, horizon: int, stride: int = 1) -> np.ndarray:
    """Repeat the last day of sub-daily data, the last week of daily data, else the last value."""
    step, day = data.series.time_index[1] - data.series.time_index[0], pd.Timedelta(days=1)
    period = day // step if step < day else 7 if step == day else 1
    origins = np.arange(data.test_start, len(data.series) - horizon + 1, stride)
    return data.series.values()[origins[:, None] - period + np.arange(horizon) % period]


def neuralforecast_backtest(model, data: Split, horizon: int) -> np.ndarray:
    """Fit a neuralforecast model and forecast every test window: (windows, horizon, variates)."""
    from neuralforecast import NeuralForecast

    values = data.series.values()
    rows, variates = values.shape
    table = pd.DataFrame(
        {
            "unique_id": np.repeat(np.arange(variates), rows),
            "ds": np.tile(np.arange(rows), variates),
            "y": values.T.ravel(),
        }
    )
    result = NeuralForecast([model], freq=1).cross_validation(
        table,
        val_size=data.test_start - data.train_end,
        test_size=rows - data.test_start,
        n_windows=None,
    )
    ordered = result.sort_values(["cutoff", "ds", "unique_id"])
    return ordered[str(model)].to_numpy().reshape(-1, horizon, variates)
