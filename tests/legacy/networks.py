"""Networks with seeded weights or a saved model's, and seeded inputs for them.

expected.json holds what release 0.7.0 gave for these. Never rewrite it.
"""

import io
import pickle
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

SAVED = Path(__file__).parents[1] / "saved_models"
FILES = sorted(
    path.relative_to(SAVED).as_posix()
    for pattern in ("*.ckpt", "*.zip", "*.pkl")
    for path in SAVED.glob(f"format_[1-7]/**/{pattern}")
)
HOURS, DAYS = ("days", 1 / 24, (1 / 24, 1 / 168)), ("days", 1.0, (1 / 7, 2 / 7))
COVARIATES = {"n_past_covariates": 5, "n_future_covariates": 2, "n_static_covariates": 2}
FORMS = {
    "paper": {"additions": False, "n_layers": 2, "embed_size": 3, "d_ff": 6},
    "gated": {"lookback": 72, "cycles": HOURS, "learn_gaps": True, "hedge": (0.6, 0.5, 1)},
    "quantiles": COVARIATES | {"cycles": DAYS, "output": "Quantiles", "hedge": (0.7, 1, 0)},
    "gaussian": {"output": "Gaussian", "branches": "shared", "cycles": DAYS, "shift": 2},
    "laplace": {"output": "Laplace", "branches": "joint", "basis": "db2", "attention": "softmax"},
    "poisson": {"output": "Poisson", "n_variates": 1, "basis": "legendre"},
    "counts": COVARIATES | {"output": "NegativeBinomial", "additions": False},
    "wide": {"n_variates": 49, "n_future_covariates": 65, "hedge": (0.5, 1, 0)},
    "long": {"lookback": 340, "horizon": 100, "n_future_covariates": 1, "hedge": (0.5, 0, 0)},
}


def build(package, form):
    """``package`` has ``FreEformer``, ``Cycles`` and ``outputs``."""
    form = {"d_model": 4} | form
    sizes = form.pop("n_variates", 3), form.pop("lookback", 23), form.pop("horizon", 3)
    cycles, kind, _ = form.pop("cycles", None), form.pop("output", "Output"), form.pop("hedge", 0)
    levels = [form.pop("levels", [0.1, 0.5, 0.8, 0.9])] if kind == "Quantiles" else []
    return package.FreEformer(
        *sizes,
        output_chunk_shift=form.pop("shift", 0),
        cycles=cycles and package.Cycles(*cycles),
        output=getattr(package.outputs, kind)(*levels),
        **form,
    ).eval()


def _normal(name, *shape):
    # numpy promises that RandomState's stream never changes.
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(random.normal(size=shape))


def seeded(package, form):
    network = build(package, form)
    state = network.state_dict()
    for name, weight in state.items():
        noise = _normal(name.replace("readout.", "output."), *weight.shape)
        if name.endswith(("gain", "widening", "deviation", "fallback", "share", "power")):
            state[name] = 0.5 + noise.sigmoid() / 2
        elif not name.endswith("frequencies"):
            state[name] = 0.7 * noise / max(weight.shape[1:], default=1) ** 0.5
    state["_extra_state"] = torch.tensor(form.get("hedge", (1, 1, 0)), dtype=torch.float64)
    network.load_state_dict(state)
    return network


def inputs(form, batch=4):
    """``forward``'s arguments. The windows are plain, gappy, flat and empty."""
    lookback, horizon = form.get("lookback", 23), form.get("horizon", 3)
    target = 5 + _normal("target", batch, lookback, form.get("n_variates", 3))
    target[0, -4:], target[1, -5:-2, 0], target[2], target[3, :, 0] = 5, np.nan, 4, np.nan
    history = 3 + _normal("history", batch, target.shape[-1], 2).abs()
    history[3] = np.nan
    covariates = []
    for kind, rows in {"past": lookback, "future": lookback + horizon, "static": 1}.items():
        values = 4 * _normal(kind, batch, rows, form.get(f"n_{kind}_covariates", 0))
        values[1, ::3] = np.nan
        covariates.append(values if values.numel() else None)
    return target, *covariates, 18_000 + torch.arange(batch, dtype=torch.float64), history


def summary(network, form):
    """Some forecasts of each window, the loss, and its gradient along a seeded direction."""
    parameters = network.parameters_of(*inputs(form))
    target = (5 + _normal("future", *parameters.shape[:-1])).round().abs()
    output = network.readout if hasattr(network, "readout") else network.output
    loss = output.loss(parameters, target, torch.tensor(1.5)).mean()
    gradients = torch.autograd.grad(loss, list(network.parameters()))
    # By position, since saved optimisers rely on the order.
    slope = sum((g * _normal(str(i), *g.shape)).sum() for i, g in enumerate(gradients))
    return {
        "forecast": parameters[:, [0, -1], 0].flatten().tolist(),
        "loss": loss.item(),
        "slope": slope.item(),
    }


def _pickled_model(content):
    """The state of a pickle's last Darts model, read without this package's classes."""
    states = []

    class Stub:
        def __new__(cls, *args):
            return super().__new__(cls)

        def __setstate__(self, state):
            states.append(state)

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            is_ours = module.startswith("freeformer_forecast")
            return Stub if is_ours else super().find_class(module, name)

    Reader(io.BytesIO(content)).load()
    return [state for state in states if "weights" in state][-1]


def read(file):
    """A saved model's form, its network's ``state_dict``, and its format."""
    path = SAVED / file
    if path.suffix == ".ckpt":
        saved = torch.load(path, weights_only=False)
        options, weights = saved["hyper_parameters"], saved["state_dict"]
    else:
        source = zipfile.Path(path, "_obj") if path.suffix == ".zip" else path
        saved = _pickled_model(source.read_bytes())
        options, weights = saved["pl_module_params"], saved["weights"]
    facts, likelihood = options["facts"], options.get("likelihood")
    widths = {name: s[-1] if s else 0 for name, s in options["train_sample_shape"].items()}
    form = options["form"] | {name: widths[name.removeprefix("n_")] for name in COVARIATES}
    form |= {
        "n_variates": widths["past_target"],
        "lookback": options["input_chunk_length"],
        "horizon": options["output_chunk_length"],
        "shift": options["output_chunk_shift"],
        "cycles": (*facts["clock"], facts["frequencies"]) if facts["frequencies"] else None,
        "learn_gaps": facts["has_gaps"] and form["additions"],
    }
    if hasattr(likelihood, "quantiles"):
        form |= {"output": "Quantiles", "levels": likelihood.quantiles}
    elif likelihood is not None:
        form["output"] = type(likelihood).__name__.removesuffix("Likelihood")
    state = {name.removeprefix("network."): torch.as_tensor(w) for name, w in weights.items()}
    return form, state, saved.get("format_version", 1)
