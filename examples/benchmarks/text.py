"""Do written reports help? Three Time-MMD series with their reports, without, and with shuffled.

    python text.py --data FOLDER

It needs the extra `text`. The folder holds tasks.json and, for each task, NAME.parquet (time, y)
and NAME_text.parquet (start, end, fact). The embeddings are kept in --cache.
"""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import protocol
from darts import TimeSeries
from tasks import Split

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# A report's dates are those of its subject. It appears later, and a weekly one quotes the next
# value. With this delay, a report joins a row that is newer than any value that it is about.
DELAY = pd.Timedelta(days=14)


def embeddings(texts: list[str], cache: Path) -> np.ndarray:
    path = cache / f"{hashlib.sha256(json.dumps([ENCODER, texts]).encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        from sentence_transformers import SentenceTransformer

        cache.mkdir(parents=True, exist_ok=True)
        np.save(path, SentenceTransformer(ENCODER).encode(texts))
    return np.load(path)


def news(reports: pd.DataFrame, times: pd.DatetimeIndex, cache: Path) -> pd.DataFrame:
    """For each step, the mean embedding of the reports that came out since the step before."""
    reports = reports[reports["fact"].str.len() > 20]
    steps = times.searchsorted(reports[["start", "end"]].max(axis=1) + DELAY)
    is_inside = (steps > 0) & (steps < len(times))
    vectors = pd.DataFrame(embeddings(reports["fact"][is_inside].tolist(), cache))
    return vectors.groupby(times[steps[is_inside]]).mean().reindex(times).rename(columns=str)


def main():
    parser = protocol.parser(__doc__)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/freeformer_forecast")
    args = protocol.start(parser, needs_data=True)
    rows = []
    for task in json.loads((args.data / "tasks.json").read_text(encoding="utf-8")):
        y = pd.read_parquet(args.data / f"{task['name']}.parquet").set_index("time")["y"]
        y, horizon = y.asfreq(task["freq"]), task["horizon"]
        start = len(y) - task["windows"] * horizon
        data = Split(TimeSeries.from_series(y), None, start, start)
        text = news(pd.read_parquet(args.data / task["text"]), y.index, args.cache)
        unit = float(y[:start].diff(task["season"]).abs().mean())
        for seed, variant in itertools.product(args.seeds, ("none", "text", "shuffled")):
            shuffled = text.sample(frac=1, random_state=seed).set_axis(text.index)
            frame = {"none": None, "text": text, "shuffled": shuffled}[variant]
            past = None if frame is None else TimeSeries.from_dataframe(frame)
            model = protocol.build("freeformer", data, None, horizon, seed)
            model.fit(data.series[:start], past_covariates=past, verbose=False)
            forecasts = protocol.backtest(model, data, horizon, past_covariates=past)
            mase = protocol.errors(forecasts, protocol.test_windows(data, horizon))["mae"] / unit
            protocol.report(rows, task=task["name"], variant=variant, seed=seed, mase=mase)
    scores = pd.DataFrame(rows).groupby(["task", "variant"], sort=False)["mase"]
    print(scores.agg(["mean", "std"]).round(4).to_string())


if __name__ == "__main__":
    main()
