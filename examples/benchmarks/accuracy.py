"""Test MSE and MAE under the standard protocol, beside peers.

python accuracy.py ETTh1 ili ETTm1:96 ETTh2@512 --data FOLDER --models freeformer tide
"""

import itertools
import json

import pandas as pd
import peers
import protocol
import tasks

MODELS = ["freeformer", "freeformer-no-val", "paper", "naive", "chronos2"]
MODELS += [*peers.DARTS_PEERS, *peers.NEURALFORECAST_PEERS]


def run(name, data, lookback, horizon, seed, stride, options):
    """One model's forecasts for the test windows, and the seconds that it took to train."""
    if name == "naive":
        return protocol.seasonal_naive(data, horizon, stride), 0.0
    if name in peers.NEURALFORECAST_PEERS:
        model = peers.neuralforecast_peer(
            name, lookback, horizon, n_variates=data.series.width, seed=seed, **options
        )
        # neuralforecast trains and backtests in one call, so this time holds both.
        forecasts, seconds = protocol.timed(
            lambda: protocol.neuralforecast_backtest(model, data, horizon)
        )
        return forecasts[::stride], seconds
    if name == "chronos2":
        from darts.models import Chronos2Model

        model = Chronos2Model(512, horizon, **options)
        model.fit(data.series[: data.test_start], future_covariates=data.known, verbose=False)
        return protocol.backtest(model, data, horizon, stride), 0.0
    model = protocol.build(name.removesuffix("-no-val"), data, lookback, horizon, seed, **options)
    use_validation = not name.endswith("-no-val")
    _, seconds = protocol.timed(lambda: protocol.fit(model, data, use_validation=use_validation))
    return protocol.backtest(model, data, horizon, stride), seconds


def main():
    parser = protocol.parser(__doc__)
    parser.add_argument("tasks", nargs="+", help="NAME[:HORIZON][@LOOKBACK or @auto]")
    parser.add_argument("--models", nargs="+", default=["freeformer"], choices=MODELS)
    parser.add_argument("--stride", type=int, default=1, help="score every n-th test window")
    parser.add_argument("--options", type=json.loads, default={}, help="model arguments, as JSON")
    args = protocol.start(parser)
    rows = []
    for spec in args.tasks:
        task = tasks.parse(spec)
        data = tasks.split(task, args.data)
        for name, horizon, seed in itertools.product(args.models, task.horizons, args.seeds):
            forecasts, seconds = run(
                name, data, task.lookback, horizon, seed, args.stride, args.options
            )
            scores = protocol.errors(forecasts, protocol.test_windows(data, horizon, args.stride))
            protocol.report(
                rows, task=spec, model=name, horizon=horizon, seed=seed, **scores, fit_s=seconds
            )
    means = pd.DataFrame(rows).groupby(["task", "model"], sort=False)[["mse", "mae", "fit_s"]]
    print(means.mean().round(3).to_string())


if __name__ == "__main__":
    main()
