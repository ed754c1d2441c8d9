"""One global model over many series: sMAPE and MASE on M4 hourly and Australian tourism.

python panels.py --data FOLDER
"""

import itertools

import numpy as np
import pandas as pd
import peers
import protocol
from darts import TimeSeries


def m4_hourly(folder):
    """Training series, test values, the peers' look-back and the season."""
    train, test = (
        pd.read_csv(folder / f"m4_hourly_{part}.csv.gz", index_col=0) for part in ("train", "test")
    )
    series = [
        TimeSeries.from_values(row.dropna().to_numpy("float32")) for _, row in train.iterrows()
    ]
    return series, test.to_numpy(), 336, 24


def tourism(folder):
    table = pd.read_csv(folder / "tourism.csv.gz", index_col=0, parse_dates=True)
    groups = table.groupby(["Region", "State", "Purpose"])["Trips"]
    series = [TimeSeries.from_series(trips.astype("float32")) for _, trips in groups]
    test = np.stack([one.values()[-8:, 0] for one in series])
    return [one[:-8] for one in series], test, 24, 4


def forecast(name, series, lookback, horizon, season, seed):
    if name == "naive":
        return np.stack([np.resize(one.values()[-season:, 0], horizon) for one in series])
    if name == "freeformer":
        from freeformer_forecast import FreEformerModel

        model = FreEformerModel(None, horizon, random_state=seed).fit(series, verbose=False)
        return np.stack([one.values()[:, 0] for one in model.predict(horizon, series)])
    # The peer's loss needs series on one scale, and its early stopping a validation part.
    scales = [one.values().std() or 1.0 for one in series]
    scaled = [one / float(scale) for one, scale in zip(series, scales, strict=True)]
    model = peers.darts_peer(
        name, lookback, horizon, rows=sum(map(len, series)), batch_size=256, random_state=seed
    )
    model.fit(
        [one[:-horizon] for one in scaled],
        val_series=[one[-lookback - horizon :] for one in scaled],
        verbose=False,
    )
    values = [one.values()[:, 0] for one in model.predict(horizon, scaled, verbose=False)]
    return np.stack(values) * np.array(scales)[:, None]


def main():
    panels = {"m4_hourly": m4_hourly, "tourism": tourism}
    parser = protocol.parser(__doc__)
    parser.add_argument("--panels", nargs="+", default=list(panels), choices=panels)
    parser.add_argument("--models", nargs="+", default=["naive", "freeformer", "nhits"])
    args = protocol.start(parser, needs_data=True)
    rows = []
    for panel, name, seed in itertools.product(args.panels, args.models, args.seeds):
        series, test, lookback, season = panels[panel](args.data)
        values, seconds = protocol.timed(
            lambda: forecast(name, series, lookback, test.shape[1], season, seed)  # noqa: B023
        )
        errors = np.abs(values - test)
        histories = (one.values()[:, 0] for one in series)
        naive_errors = [np.abs(past[season:] - past[:-season]).mean() for past in histories]
        smape = 200 * np.mean(errors / np.maximum(np.abs(values) + np.abs(test), 1e-12))
        mase = np.mean(errors.mean(1) / naive_errors)
        protocol.report(rows, panel=panel, model=name, smape=smape, mase=mase, seconds=seconds)
    print(pd.DataFrame(rows).groupby(["panel", "model"], sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
