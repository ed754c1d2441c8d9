"""Time each kind of forecast through each interface, beside the faster of DLinear and TiDE.

python features.py --variates 7 70
"""

from functools import partial

import numpy as np
import protocol
import torch
from darts import TimeSeries
from darts.models import DLinearModel, TiDEModel
from darts.utils.likelihood_models import QuantileRegression
from speed import generated, typical

from freeformer_forecast import FreEformerForecaster, FreEformerModel
from freeformer_forecast.diagnostics import explain_forecast
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.rolling import roll
from freeformer_forecast.nn.sampling import sample_paths

ROWS, LOOKBACK, HORIZON, PATHS = 1_000, 96, 24, 500
LEVELS = (0.1, 0.5, 0.9)
STEPS = range(1, HORIZON + 1)
LONG = 10 * HORIZON
# How long a model was trained does not change the cost of a forecast.
OURS = {"effort": "quick", "random_state": 0}
PEERS = [partial(peer, n_epochs=1, batch_size=512) for peer in (DLinearModel, TiDEModel)]


def in_darts(build, y, X):
    """Each feature's call, for any Darts network."""
    series, known = TimeSeries.from_dataframe(y), TimeSeries.from_dataframe(X)

    def fitted(likelihood=None, **covariates):
        model = build(LOOKBACK, HORIZON, likelihood=likelihood)
        return model.fit(series, verbose=False, **covariates)

    def call(model, n=HORIZON, **options):
        return partial(model.predict, n, verbose=False, **options)

    plain, uncertain = fitted(), fitted(QuantileRegression(list(LEVELS)))
    informed = fitted(future_covariates=known)
    calls = {
        "point": call(plain),
        "ten horizons": call(plain, LONG),
        "quantiles": call(uncertain, predict_likelihood_parameters=True),
        "paths": call(uncertain, num_samples=PATHS),
        "covariates": call(informed),
    }
    if isinstance(informed, FreEformerModel):
        calls["parts"] = partial(informed.explain_forecast, HORIZON)
    return calls


def in_sktime(y, X):
    plain, informed = (
        FreEformerForecaster(LOOKBACK, HORIZON, verbose=False, **OURS).fit(y, X=known)
        for known in (None, X[:ROWS])
    )
    return {
        "point": partial(plain.predict, STEPS),
        "ten horizons": partial(plain.predict, range(1, LONG + 1)),
        "quantiles": partial(plain.predict_quantiles, STEPS, alpha=list(LEVELS)),
        "paths": partial(plain.predict_samples, STEPS, n_samples=PATHS),
        "covariates": partial(informed.predict, STEPS, X[ROWS:]),
        "parts": partial(informed.explain_forecast, STEPS, X[ROWS:]),
    }


def in_torch(y, X):
    series, known = TimeSeries.from_dataframe(y), TimeSeries.from_dataframe(X)
    plain, informed = (
        FreEformerModel(LOOKBACK, HORIZON, **OURS).fit(series, None, one, verbose=False).network
        for one in (None, known)
    )
    position = plain.cycles.position(torch.tensor([y.index[-1].timestamp()], dtype=torch.float64))
    window = Inputs(torch.tensor(y.to_numpy()[None, -LOOKBACK:]), position=position)
    both = window._replace(future_covariates=torch.tensor(X.to_numpy()[None, ROWS - LOOKBACK :]))
    calls = {
        "point": lambda: plain(*window),
        "ten horizons": lambda: roll(plain, window, LONG).point(),
        "quantiles": lambda: plain.decompose(window).quantiles(LEVELS),
        "paths": lambda: sample_paths(plain, plain.decompose(window), None, PATHS),
        "covariates": lambda: informed(*both),
        "parts": lambda: explain_forecast(informed, both, HORIZON, history=y, times=X.index[ROWS:]),
    }
    return {name: torch.inference_mode()(call) for name, call in calls.items()}


def main():
    parser = protocol.parser(__doc__)
    parser.add_argument("--variates", nargs="+", type=int, default=[7, 70])
    for variates in protocol.start(parser).variates:
        y, X = generated(ROWS, variates), generated(ROWS + HORIZON, 3, seed=1).add_prefix("x")
        peers = [in_darts(peer, y, X) for peer in PEERS]
        ours = {
            "darts": in_darts(partial(FreEformerModel, **OURS), y, X),
            "sktime": in_sktime(y, X),
            "torch": in_torch(y, X),
        }
        for name in ours["darts"]:
            row = {f"{kind}_ms": 1e3 * typical(calls[name], 0.5) for kind, calls in ours.items()}
            times = [1e3 * typical(calls[name], 0.5) for calls in peers if name in calls]
            row["peer_ms"] = min(times, default=np.nan)
            protocol.report([], variates=variates, feature=name, **row)


if __name__ == "__main__":
    main()
