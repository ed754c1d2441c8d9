"""Is it worth filling gaps beforehand? Errors on the observed test values of two air quality files.

python gaps.py --data FOLDER
"""

import itertools

import numpy as np
import pandas as pd
import protocol
from darts import TimeSeries
from tasks import Split

LOOKBACK, HORIZON = 96, 24
# Interpolating would let a forecast see the value that ends a gap, so it is for training only.
FILLS = {
    "as read": (lambda frame: frame, lambda frame: frame),
    "forward fill": (lambda frame: frame.ffill().bfill(),) * 2,
    "interpolate": (lambda frame: frame.interpolate().bfill(), lambda frame: frame.ffill().bfill()),
    "mean": (lambda frame: frame.fillna(0),) * 2,
}


def valencia(folder):
    return pd.read_csv(folder / "air_quality_valencia.csv.gz", index_col=0, parse_dates=True)


def uci(folder):
    frame = pd.read_csv(
        folder / "AirQualityUCI.csv.gz", sep=";", decimal=",", na_values=["-200", "-200,0"]
    )
    frame = frame.dropna(subset="Date").filter(regex="^(?!Unnamed|,)")
    stamps = frame.pop("Date") + " " + frame.pop("Time")
    return frame.set_axis(pd.to_datetime(stamps, format="%d/%m/%Y %H.%M.%S"))


def main():
    args = protocol.start(protocol.parser(__doc__), needs_data=True)
    rows = []
    for read in (valencia, uci):
        frame = read(args.data)
        start = int(0.8 * len(frame))
        frame = (frame - frame[:start].mean()) / frame[:start].std()
        truth = protocol.test_windows(
            Split(TimeSeries.from_dataframe(frame), None, start, start), HORIZON
        )
        for (fill, fills), seed in itertools.product(FILLS.items(), args.seeds):
            training, test = (
                Split(TimeSeries.from_dataframe(filled), None, start, start)
                for filled in (fills[0](frame[:start]), fills[1](frame))
            )
            model = protocol.build("freeformer", training, LOOKBACK, HORIZON, seed)
            protocol.fit(model, training, use_validation=False)
            errors = protocol.backtest(model, test, HORIZON) - truth
            scores = {"mse": np.nanmean(errors**2), "mae": np.nanmean(np.abs(errors))}
            protocol.report(rows, file=read.__name__, gaps=fill, **scores)
    print(pd.DataFrame(rows).groupby(["file", "gaps"], sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
