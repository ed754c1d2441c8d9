"""Does the attention find leading series, and what do chance correlations cost?

    python leaders.py followers independent los_loop danube_discharge hangzhou_metro --data FOLDER

The first two are generated, and need no folder. "best" knows how they were made.
"""

import itertools

import numpy as np
import pandas as pd
import protocol
import tasks
from darts import TimeSeries

ROWS, VARIATES, HORIZON, PERSISTENCE, NOISE = 3_000, 300, 6, 0.7, 0.3


def generated(has_followers: bool, seed: int) -> tuple[tasks.Split, np.ndarray, set[tuple]]:
    """The data, the best possible forecasts of its second half of columns, and the true links.

    Each column is an autoregression of unit variance. A follower instead repeats a column of the
    first half, a horizon or more later, with noise.
    """
    rng, half, test_start = np.random.default_rng(seed), VARIATES // 2, ROWS * 4 // 5
    values = rng.normal(size=(ROWS, VARIATES))
    for row in range(1, ROWS):
        values[row] = PERSISTENCE * values[row - 1] + (1 - PERSISTENCE**2) ** 0.5 * values[row]
    origins, steps = np.arange(test_start, ROWS - HORIZON + 1)[:, None], np.arange(HORIZON)
    best, links = values[origins - 1, half:] * PERSISTENCE ** (steps[:, None] + 1), set()
    if has_followers:
        leaders, lags = rng.permutation(half), rng.integers(HORIZON, 2 * HORIZON + 1, half)
        repeated = values[np.arange(ROWS)[:, None] - lags, leaders]
        values[:, half:] = repeated + NOISE * rng.normal(size=repeated.shape)
        best = repeated[origins + steps]
        links = set(zip(map(str, range(half, VARIATES)), map(str, leaders), lags, strict=True))
    series = TimeSeries.from_dataframe(pd.DataFrame(values, dtype="float32").rename(columns=str))
    return tasks.Split(series, None, test_start, test_start), best, links


def main():
    parser = protocol.parser(__doc__)
    parser.add_argument("tasks", nargs="+", help="followers, independent or NAME[:HORIZON]")
    args = protocol.start(parser)
    rows = []
    for spec, seed in itertools.product(args.tasks, args.seeds):
        if spec in ("followers", "independent"):
            data, best, links = generated(spec == "followers", seed)
            horizon, scored = HORIZON, np.s_[..., VARIATES // 2 :]
        else:
            task = tasks.parse(spec)
            data, best, links = tasks.split(task, args.data), None, None
            horizon, scored = task.horizons[0], np.s_[...]
        truth = protocol.test_windows(data, horizon)[scored]
        if best is not None:
            protocol.report(rows, task=spec, model="best", **protocol.errors(best, truth))
        for attention in ("enhanced", "softmax"):
            model = protocol.build("freeformer", data, None, horizon, seed, attention=attention)
            protocol.fit(model, data, use_validation=False)
            scores = protocol.errors(protocol.backtest(model, data, horizon)[scored], truth)
            found = model.explain_attention().leaders[["variate", "leader", "lag"]]
            scores["links"] = len(found)
            if links is not None:
                scores["true_links"] = len(links & set(found.itertuples(index=False, name=None)))
            protocol.report(rows, task=spec, model=attention, **scores)
    means = pd.DataFrame(rows).groupby(["task", "model"], sort=False).mean()
    print(means.round(4).to_string())
    enhanced, softmax = (
        means.xs(one, level="model")[["mse", "mae"]] for one in ("enhanced", "softmax")
    )
    print("Gain over softmax, in percent:", (100 * (1 - enhanced / softmax)).round(1), sep="\n")


if __name__ == "__main__":
    main()
