"""Test errors with another basis, attention, branch layout or start, one change at a time.

python ablation.py ETTh1:96 ili:12 los_loop --data FOLDER
"""

import itertools

import pandas as pd
import protocol
import tasks

VARIANTS = {
    "default": {},
    **{basis: {"basis": basis} for basis in ("haar", "db4", "legendre", "chebyshev", "laguerre")},
    "softmax attention": {"attention": "softmax"},
    "shared branches": {"branches": "shared"},
    "joint branches": {"branches": "joint"},
    "random weights": {"pretrained": False},
    "quick": {"effort": "quick"},
    "thorough": {"effort": "thorough"},
    "no calendar": {"calendar": False},
    "no calendar, no additions": {"calendar": False, "additions": False},
}


def main():
    parser = protocol.parser(__doc__)
    parser.add_argument("tasks", nargs="+", help="NAME:HORIZON")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    args = protocol.start(parser)
    rows = []
    for spec in args.tasks:
        task = tasks.parse(spec)
        data, horizon = tasks.split(task, args.data), task.horizons[0]
        for variant, seed in itertools.product(args.variants, args.seeds):
            options = VARIANTS[variant]
            model = protocol.build("freeformer", data, task.lookback, horizon, seed, **options)
            forecasts = protocol.backtest(protocol.fit(model, data), data, horizon)
            scores = protocol.errors(forecasts, protocol.test_windows(data, horizon))
            protocol.report(rows, task=spec, variant=variant, seed=seed, **scores)
    mse = pd.DataFrame(rows).groupby(["variant", "task"], sort=False)["mse"]
    print(mse.agg(["mean", "std"]).unstack().swaplevel(axis=1)[args.tasks].round(4).to_string())


if __name__ == "__main__":
    main()
