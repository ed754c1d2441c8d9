"""Speed and peak memory beside peers, as ratios from one run. Run it on an idle machine.

python speed.py fit calls folds shapes growth covariates --data FOLDER
"""

import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import forkserver, get_context

import accuracy
import numpy as np
import pandas as pd
import protocol
import tasks
import torch
from darts import TimeSeries

from freeformer_forecast import PAPER, FreEformerForecaster, FreEformerModel


def typical(call, budget=1.0):
    """The median seconds of as many calls as fit the budget, after one to warm up."""
    call()
    times, deadline = [], time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(protocol.timed(call)[1])
    return statistics.median(times)


def generated(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    cycles = np.sin(2 * np.pi * np.arange(rows)[:, None] / 24 + rng.uniform(0, 6, columns))
    values = (
        cycles
        + 0.3 * rng.normal(size=(rows, columns))
        + 0.05 * rng.normal(size=(rows, columns)).cumsum(0)
    )
    index = pd.date_range("2020-01-01", periods=rows, freq="h")
    return pd.DataFrame(values.astype("float32"), index).rename(columns=str)


def _measure(threads, job, *arguments):
    torch.set_num_threads(threads)
    protocol.silence()
    return job(*arguments) | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}


def in_own_process(job, *arguments):
    """The job's figures, and the peak memory of a process that does nothing else."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_measure, torch.get_num_threads(), job, *arguments).result()


def fit_etth1(name, folder, seeds):
    data, runs = tasks.split(tasks.parse("ETTh1"), folder), []
    # The first fit of a process also imports much of torch, whatever the model.
    protocol.fit(protocol.build("dlinear", data, 96, 1, 0, n_epochs=1, batch_size=4096), data)
    for seed in seeds:
        forecasts, seconds = accuracy.run(name, data, 96, 96, seed, 1, {})
        scores = protocol.errors(forecasts, protocol.test_windows(data, 96))
        runs.append(scores | {"fit_s": seconds})
    return pd.DataFrame(runs).mean().to_dict()


def fit(args):
    """ETTh1 96 to 96, to each model's own stop."""
    for name in args.models:
        yield {"model": name} | in_own_process(fit_etth1, name, args.data, args.seeds)


def forecasting_calls(model, data, horizon):
    start = data.series.time_index[data.test_start]
    options = {"start": start, "forecast_horizon": horizon, "retrain": False}
    backtest = partial(model.historical_forecasts, data.series, **options)
    return {
        "predict": partial(model.predict, horizon, verbose=False),
        "backtest": partial(backtest, last_points_only=False),
        "backtest, last points": backtest,
    }


def calls(args):
    """One forecast and two backtests, on ETTh1 and on generated wide data."""
    wide = tasks.Split(TimeSeries.from_dataframe(generated(1_000, 321)), None, 500, 750)
    for data, horizon in ((tasks.split(tasks.parse("ETTh1"), args.data), 96), (wide, 24)):
        models = [
            protocol.fit(protocol.build(name, data, 96, horizon, 0, **options), data)
            for name, options in (("freeformer", {}), ("tide", {"n_epochs": 1}))
        ]
        by_model = [forecasting_calls(model, data, horizon) for model in models]
        for job in by_model[0]:
            ours, tide = (typical(jobs[job], 2) for jobs in by_model)
            row = {"ms": 1e3 * ours, "tide_ms": 1e3 * tide, "ratio": tide / ours}
            yield {"variates": data.series.width, "call": job} | row


def folds(args):
    """One fold of `evaluate(strategy="no-update_params")`: its update and its predict."""
    from sktime.forecasting.ltsf import LTSFLinearForecaster
    from sktime.forecasting.model_evaluation import evaluate
    from sktime.split import ExpandingWindowSplitter

    for columns, history in [(7, 1_500), (7, 30_000), (321, 1_500), (321, 15_000)]:
        y, fh = generated(history + 20 * 24, columns), np.arange(1, 25)
        pair = (
            FreEformerForecaster(96, effort="quick", verbose=False),
            LTSFLinearForecaster(96, 24, num_epochs=1, batch_size=512, in_channels=columns),
        )
        cv, results = ExpandingWindowSplitter(fh, history, 24), []
        for one in pair:
            table = evaluate(one, cv, y, strategy="no-update_params", error_score="raise")
            results.append(1e3 * (table["fit_time"] + table["pred_time"])[1:].median())
        ours, ltsf = results
        yield {
            "variates": columns,
            "rows": history,
            "ms": ours,
            "ltsf_ms": ltsf,
            "ratio": ltsf / ours,
        }


def shapes(args):
    """Generated data of 2,000 rows. The peer is DLinear, or TiDE if there are covariates."""
    for columns, lookback, covariates in [
        (1, 12, 0),
        (1, 96, 3),
        (7, 720, 0),
        (7, 96, 3),
        (321, 96, 0),
        (321, 96, 3),
    ]:
        frame, horizon = generated(2_000, columns), max(3, lookback // 4)
        known = TimeSeries.from_dataframe(generated(2_200, covariates, 1)) if covariates else None
        data = tasks.Split(TimeSeries.from_dataframe(frame), known, 1_500, 1_750)
        row = {"variates": columns, "lookback": lookback, "covariates": covariates}
        # DLinear mixes all the variates once it has covariates, which wide data has no room for.
        for name in ("freeformer", "tide" if covariates else "dlinear"):
            model, prefix = (
                protocol.build(name, data, lookback, horizon, 0),
                "" if name == "freeformer" else "peer_",
            )
            row[f"{prefix}fit_s"] = protocol.timed(partial(protocol.fit, model, data))[1]
            row[f"{prefix}predict_ms"] = 1e3 * typical(
                partial(model.predict, horizon, verbose=False), 0.3
            )
            forecasts, row[f"{prefix}backtest_s"] = protocol.timed(
                partial(protocol.backtest, model, data, horizon)
            )
            row[f"{prefix}mae"] = protocol.errors(forecasts, protocol.test_windows(data, horizon))[
                "mae"
            ]
        yield row


def retraining(args):
    """A backtest that retrains three times, on 7 variates and 2,000 rows."""
    series = TimeSeries.from_dataframe(generated(2_000, 7))
    data = tasks.Split(series, None, 0, 0)
    for name in ("freeformer", "dlinear", "tide"):
        model = protocol.build(name, data, 96, 24, 0)
        held_out = {} if name == "freeformer" else {"val_length": 200}
        options = {"start": series.time_index[1_700], "forecast_horizon": 24, "stride": 100}
        run = partial(
            model.historical_forecasts,
            series,
            fit_kwargs={"verbose": False},
            predict_kwargs={"verbose": False},
            **options,
            **held_out,
        )
        yield {"model": name, "seconds": protocol.timed(run)[1]}


def fit_generated(rows, columns, n_series):
    series = [TimeSeries.from_dataframe(generated(rows, columns, seed)) for seed in range(n_series)]
    FreEformerModel(2, n_epochs=1).fit(series[0][:10], verbose=False)
    model = FreEformerModel(output_chunk_length=24, random_state=0)
    fit_s = protocol.timed(lambda: model.fit(series, verbose=False))[1]
    return {"fit_s": fit_s, "predict_ms": 1e3 * typical(lambda: model.predict(24, series), 0.3)}


def growth(args):
    """Ten times the rows, ten times the series, and very wide data."""
    for size in [
        (20_000, 7, 1),
        (200_000, 7, 1),
        (300, 1, 300),
        (300, 1, 3_000),
        (2_000, 2_000, 1),
    ]:
        yield dict(zip(("rows", "variates", "series"), size, strict=True)) | in_own_process(
            fit_generated, *size
        )


def fit_with_covariates(kind, count):
    known = np.random.default_rng(1).normal(size=(3_000, count)).astype("float32")
    y = generated(3_000, 1) + known[:, :1] + np.roll(known[:, 1:2], 3, 0)
    series, model = TimeSeries.from_dataframe(y), FreEformerModel(None, 24, random_state=0)
    FreEformerModel(2, n_epochs=1).fit(series[:10], verbose=False)
    given = {kind: TimeSeries(y.index, known)}
    return {"fit_s": protocol.timed(lambda: model.fit(series, verbose=False, **given))[1]}


def covariates(args):
    """Ten times the covariates, of which one acts at once and one three steps later."""
    for kind in ("past_covariates", "future_covariates"):
        for count in (3, 30, 300, 3_000):
            yield {kind: count} | in_own_process(fit_with_covariates, kind, count)


def gpu(args):
    """Fits and backtests on the GPU, beside TiDE on it and our own on the CPU."""
    if not torch.cuda.is_available():
        raise SystemExit("This part needs a CUDA GPU.")
    on_cpu = {"pl_trainer_kwargs": {"accelerator": "cpu"}}
    runs = {"gpu": ("freeformer", {}), "cpu": ("freeformer", on_cpu), "tide_gpu": ("tide", {})}
    # A first fit also loads the kernels. bike's covariates call for the most kinds.
    data = tasks.split(tasks.parse("bike"), args.data)
    for name, options in runs.values():
        brief = protocol.build(name, data, 168, 24, 0, n_epochs=1, batch_size=256, **options)
        protocol.fit(brief, data)
    for spec in ["ETTh1:96", "ili:12", "ecl35", "bike"]:
        task = tasks.parse(spec)
        data, horizon = tasks.split(task, args.data), task.horizons[0]
        for label, (name, options) in runs.items():
            model = protocol.build(name, data, task.lookback, horizon, 0, **options)
            row = {"fit_s": protocol.timed(partial(protocol.fit, model, data))[1]}
            backtest = partial(protocol.backtest, model, data, horizon)
            row |= protocol.errors(backtest(), protocol.test_windows(data, horizon))
            row["backtest_ms"] = 1e3 * typical(backtest, 0)
            yield {"task": spec, "model": label} | row


def network(args):
    """The plain module at the published size, against the same weights with no shortcut."""
    from literal import literal_forward

    from freeformer_forecast.nn import FreEformer

    sizes = {
        name: PAPER[name]
        for name in PAPER.keys() - {"calendar", "recipe", "n_epochs", "batch_size"}
    }
    for columns, batch in [(7, 32), (321, 8), (862, 2)]:
        module = FreEformer(columns, 96, 96, **sizes).to(args.device)
        window = torch.randn(batch, 96, columns, device=args.device)
        optimiser = torch.optim.Adam(module.parameters(), 1e-4, fused=True)

        def step(forward, optimiser=optimiser, window=window):
            optimiser.zero_grad()
            forward(window).abs().mean().backward()
            optimiser.step()

        forwards = module, partial(literal_forward, module)
        ours, literal = (typical(partial(step, forward)) for forward in forwards)
        row = {"variates": columns, "step_ms": 1e3 * ours, "step_ratio": literal / ours}
        module.eval()
        with torch.inference_mode():
            ours, literal = (typical(partial(forward, window)) for forward in forwards)
        yield row | {"inference_ms": 1e3 * ours, "inference_ratio": literal / ours}


def main():
    parts = {
        part.__name__: part
        for part in (fit, calls, folds, shapes, retraining, growth, covariates, network, gpu)
    }
    parser = protocol.parser(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--models", nargs="+", default=["freeformer", "dlinear", "tide"])
    parser.add_argument("--device", default="cpu", help="for the part `network`")
    parser.add_argument("--no-onednn", action="store_true", help="for the part `network`")
    args = protocol.start(parser)
    torch.backends.mkldnn.enabled = not args.no_onednn
    # A process inherits its parent's peak memory, so the parent of the measured ones starts now.
    forkserver.ensure_running()
    for name in args.parts:
        print(f"# {name}: {parts[name].__doc__}")
        for row in parts[name](args):
            protocol.report([], **row)


if __name__ == "__main__":
    main()
