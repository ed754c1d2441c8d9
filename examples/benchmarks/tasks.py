"""The benchmark tasks: where each file is, how it is split and what is forecast."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from darts import TimeSeries
from darts import datasets as darts_datasets


@dataclass(frozen=True)
class Task:
    name: str
    # None leaves it to the model, which only ours can do.
    lookback: int | None = 96
    horizons: tuple[int, ...] = (96, 192, 336, 720)
    # Ends of the training, validation and test parts: rows, or shares of all rows.
    ends: tuple[float, float, float] = (0.7, 0.8, 1.0)
    target: str | None = None
    known: tuple[str, ...] = ()
    darts_dataset: str | None = None
    # The published file's name, and its step where it has no stamps.
    file: str | None = None
    step: str | None = None


ETT_HOURLY = (8640, 11520, 14400)
ETT_QUARTER_HOURLY = (34560, 46080, 57600)
SHORT = {"lookback": 12, "horizons": (3, 6, 9, 12)}
PEMS = {"horizons": (12, 24, 48, 96), "ends": (0.6, 0.8, 1.0), "step": "5min"}
DAY_AHEAD = {"lookback": 168, "horizons": (24,)}

PAPER_TASKS = [
    Task("ETTh1", ends=ETT_HOURLY, darts_dataset="ETTh1Dataset"),
    Task("ETTh2", ends=ETT_HOURLY, darts_dataset="ETTh2Dataset"),
    Task("ETTm1", ends=ETT_QUARTER_HOURLY, darts_dataset="ETTm1Dataset"),
    Task("ETTm2", ends=ETT_QUARTER_HOURLY, darts_dataset="ETTm2Dataset"),
    Task("weather", darts_dataset="WeatherDataset"),
    Task("exchange", darts_dataset="ExchangeRateDataset", file="exchange_rate.csv", step="D"),
    Task("electricity"),
    Task("traffic", darts_dataset="TrafficDataset"),
    Task("solar", file="solar_AL.txt", step="10min"),
    *(Task(f"PEMS0{district}", file=f"PEMS0{district}.npz", **PEMS) for district in "3478"),
    Task("ili", file="national_illness.csv", **SHORT),
    *(Task(name, **SHORT) for name in ("covid", "metr_la", "nasdaq", "wiki")),
]
OTHER_TASKS = [
    Task("los_loop", 12, (12,)),
    Task("danube_discharge", 96, (7,)),
    Task("hangzhou_metro", 96, (24,)),
    Task("ecl35", 96, (24,)),
    Task("price_np", target="price", **DAY_AHEAD),
    Task("price_de", target="price", **DAY_AHEAD),
    Task("bike", target="users", known=("holiday", "workingday", "temp", "hum"), **DAY_AHEAD),
]
TASKS = {task.name: task for task in PAPER_TASKS + OTHER_TASKS}


def parse(spec: str) -> Task:
    """``NAME``, ``NAME:HORIZON``, or either followed by ``@LOOKBACK`` or ``@auto``."""
    spec, _, lookback = spec.partition("@")
    name, _, horizon = spec.partition(":")
    task = TASKS[name]
    return replace(
        task,
        lookback=None if lookback == "auto" else int(lookback or task.lookback),
        horizons=(int(horizon),) if horizon else task.horizons,
    )


def read(task: Task, folder: Path | None) -> pd.DataFrame:
    """The task's table on a regular time grid, from ``folder`` or else from Darts' data sets."""
    if folder is None:
        if task.darts_dataset is None:
            raise SystemExit(f"Darts does not ship {task.name}: pass --data FOLDER.")
        frame = getattr(darts_datasets, task.darts_dataset)().load().to_dataframe()
    else:
        names = [task.name + suffix for suffix in (".csv.gz", ".csv", ".parquet")]
        names += filter(None, [task.file])
        path = next((folder / name for name in names if (folder / name).exists()), None)
        if path is None:
            raise SystemExit(f"{folder} holds none of {names}.")
        if path.suffix == ".npz":
            frame = pd.DataFrame(np.load(path)["data"][:, :, 0])
        elif path.suffix == ".parquet":
            frame = pd.read_parquet(path).set_index("time").drop(columns="id", errors="ignore")
        elif path.suffix == ".txt":
            frame = pd.read_csv(path, header=None)
        else:
            frame = pd.read_csv(path, index_col=0)
    if pd.api.types.is_integer_dtype(frame.index):
        start, step = "2000-01-01", task.step
    else:
        # The protocol counts rows, and some files skip or repeat a few stamps.
        start, second = pd.to_datetime(frame.index[:2])
        step = second - start
    return frame.set_axis(pd.date_range(start, periods=len(frame), freq=step)).rename(columns=str)


@dataclass(frozen=True)
class Split:
    """A task's series, z-scored with the statistics of its training part."""

    series: TimeSeries
    known: TimeSeries | None
    train_end: int
    test_start: int


def split(task: Task, folder: Path | None) -> Split:
    frame = read(task, folder)
    if task.known:
        frame = frame[[task.target, *task.known]]
    rows = len(frame)
    train_end, test_start, end = task.ends
    if end == 1.0:
        test_rows = int(rows * round(1 - test_start, 6))
        train_end, test_start, end = int(rows * train_end), rows - test_rows, rows
    train = frame[:train_end]
    frame = ((frame[:end] - train.mean()) / train.std(ddof=0).replace(0, 1)).astype("float32")
    if task.target is None:
        return Split(TimeSeries.from_dataframe(frame), None, train_end, test_start)
    target, known = frame[[task.target]], frame.drop(columns=task.target)
    return Split(*map(TimeSeries.from_dataframe, (target, known)), train_end, test_start)
