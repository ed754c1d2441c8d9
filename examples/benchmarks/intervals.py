"""Coverage of an 80% interval, for single steps and for totals, and its quantiles' pinball loss.

python intervals.py ETTh1:96 bike --data FOLDER
"""

import itertools

import numpy as np
import pandas as pd
import protocol
import tasks
from darts.utils.likelihood_models import QuantileRegression

LEVELS = [0.1, 0.5, 0.9]
TOTAL_WINDOWS, SAMPLES = 100, 200


def total_coverage(model, data, horizon):
    """How often a column's sum over the horizon lies in the 80% interval of its samples' sums."""
    stride = (len(data.series) - data.test_start) // TOTAL_WINDOWS | 1
    totals = protocol.backtest(model, data, horizon, stride, num_samples=SAMPLES).sum(1)
    low, high = np.quantile(totals, [LEVELS[0], LEVELS[-1]], axis=-1)
    truth = protocol.test_windows(data, horizon, stride).sum(1)
    return ((low <= truth) & (truth <= high)).mean()


def main():
    parser = protocol.parser(__doc__)
    parser.add_argument("tasks", nargs="+", help="NAME[:HORIZON]")
    parser.add_argument("--models", nargs="+", default=["freeformer", "tide"])
    args = protocol.start(parser)
    rows = []
    for spec in args.tasks:
        task = tasks.parse(spec)
        data = tasks.split(task, args.data)
        for name, horizon, seed in itertools.product(args.models, task.horizons, args.seeds):
            likelihood = QuantileRegression(LEVELS)
            model = protocol.build(name, data, task.lookback, horizon, seed, likelihood=likelihood)
            protocol.fit(model, data)
            truth = protocol.test_windows(data, horizon)[..., None]
            forecasts = protocol.backtest(model, data, horizon, predict_likelihood_parameters=True)
            errors = truth - forecasts.reshape(*truth.shape[:-1], len(LEVELS))
            covered = (errors[..., 0] >= 0) & (errors[..., -1] <= 0)
            pinball = np.maximum(errors * LEVELS, errors * np.subtract(LEVELS, 1))
            scores = {"coverage": covered.mean(), "pinball": pinball.mean()}
            scores["totals"] = total_coverage(model, data, horizon)
            protocol.report(rows, task=spec, model=name, seed=seed, **scores)
    means = pd.DataFrame(rows).groupby(["task", "model"], sort=False)[
        ["coverage", "totals", "pinball"]
    ]
    print(means.mean().round(4).to_string())


if __name__ == "__main__":
    main()
