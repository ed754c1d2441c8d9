"""Training across processes, and across a process's death."""

import pickle
import signal
import socket
from pathlib import Path

import torch
from processes import run_python
from scripts import forked, killed, on_two_processes
from synthetic import assert_same, model, ringing, ts

from freeformer_forecast import FreEformerModel

EXAMPLE = Path(__file__).parents[1] / "examples" / "distributed.py"


def torchrun(script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = ["--master-addr", "127.0.0.1", "--master-port", port]
    return run_python("-m", "torch.distributed.run", "--nproc-per-node", 2, *place, script)


def test_two_processes_end_with_the_same_model_as_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    torchrun(on_two_processes.__file__)
    first, second = (pickle.loads(Path(f"results-{rank}.pkl").read_bytes()) for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0, equal_nan=True)
    assert first["darts"] == second["darts"] and len(second["sktime"]) == 3 * 6
    saved = sorted(path.name for path in Path().iterdir() if path.suffix != ".pkl")
    assert saved == ["darts-0.pt", "darts-0.pt.ckpt", "sktime-0.zip"]

    series = [ts(frame) for frame in on_two_processes.FRAMES]
    assert FreEformerModel.load("darts-0.pt").predict(6, series) == first["darts"]
    alone = model(**on_two_processes.OPTIONS).fit(series, verbose=False).predict(6, series)
    for together, single in zip(first["darts"], alone, strict=True):
        assert_same(together, single, 0.02)


def test_the_distributed_example_runs(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    assert torchrun(EXAMPLE).stdout.count(b"forecasts 3 series") == 2


def test_a_killed_run_resumes_to_the_same_accuracy():
    assert (
        run_python(killed.__file__, int(signal.SIGKILL), check=False).returncode == -signal.SIGKILL
    )
    resumed = FreEformerModel.load_from_checkpoint(best=False, **killed.PLACE)
    steps = []
    resumed.network.mixer.register_forward_hook(lambda mixer, *_: steps.append(mixer.training))
    assert resumed.network.calibration.evidence > 0
    summary = resumed.fit(killed.SERIES, verbose=False).summary()
    assert summary.steps == resumed.trainer.global_step
    done_before = 2 * resumed.trainer.num_training_batches
    assert sum(steps) == summary.steps - done_before + summary.refit_steps

    test, options = ts(ringing(400, seed=1)), {"retrain": False, "forecast_horizon": 6}
    unbroken = model(**killed.OPTIONS).fit(killed.SERIES, verbose=False)
    assert abs(resumed.backtest(test, **options) / unbroken.backtest(test, **options) - 1) < 0.02
    assert resumed.network.calibration.evidence == unbroken.network.calibration.evidence


def test_a_terminated_fit_does_not_exit_as_a_success():
    run = run_python(killed.__file__, int(signal.SIGTERM), check=False)
    assert run.returncode == 128 + signal.SIGTERM


def test_forked_processes_give_the_model_and_the_checkpoint_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    run_python(forked.__file__)
    together = FreEformerModel.load("forked.pt")
    last = FreEformerModel.load_from_checkpoint(best=False, **killed.PLACE)
    assert last.predict(6, killed.SERIES) == together.predict(6)
    alone = model(**killed.OPTIONS).fit(killed.SERIES, verbose=False)
    assert together.summary().steps == alone.summary().steps and together.summary().refit_steps
    assert_same(*(one.network.calibration.widening for one in (together, alone)), 0.02)
    assert_same(together.predict(6), alone.predict(6), 0.02)
