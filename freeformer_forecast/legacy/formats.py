"""Load weights that were saved in formats 1 to 7."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from freeformer_forecast.legacy.calendar import FLAT_GAIN
from freeformer_forecast.legacy.network import FreEformer, Hedge
from freeformer_forecast.legacy.outputs import Gaussian, Output

LAST_FORMAT = 7


def load_weights(network: FreEformer, state_dict: Mapping[str, Tensor], version: int) -> None:
    """Load a ``state_dict`` of format ``version``, or raise a ValueError and change nothing."""
    network.load_state_dict(lift(network, state_dict, version))


def lift(network: FreEformer, state_dict: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    """A ``state_dict`` of format ``version`` in format 7, with every weight of ``network``.

    What a later format added gets the value at which it has no effect.
    """
    if version not in range(1, LAST_FORMAT + 1):
        raise ValueError(f"This network reads formats 1 to {LAST_FORMAT}, not {version!r}.")
    wanted = network.state_dict()
    # Today's networks have an `output` of another kind.
    state = {re.sub(r"^output\.", "readout.", name): w for name, w in state_dict.items()}

    def add(value: float, *prefixes: str) -> None:
        for name in wanted:
            if name.startswith(prefixes):
                state.setdefault(name, torch.full_like(wanted[name], value))

    def take(name: str) -> Tensor:
        if name not in state:
            raise _damaged(version, [f"lacks `{name}`"])
        return state.pop(name)

    if version < 2:
        add(0, "gate.", "future.analogues.gate.", "future.analogues.age")
        if (keys := "future.analogues.keys.weight") in wanted:
            # Any keys will do behind a shut gate, except zeros, which would get no gradient.
            state.setdefault(keys, torch.eye(*wanted[keys].shape))
    if version < 3:
        add(0, "calendar.roughness_power")
    if version < 4:
        add(1 / FLAT_GAIN, "calendar.when_flat")
        if isinstance(network.readout, Gaussian):
            add(1, "readout.widening")
    if version < 6:
        shares = take("_extra_state").tolist() if version == 5 else []
        state["_extra_state"] = torch.tensor(Hedge(*shares), dtype=torch.float64)
    if version < 7:
        add(0, "past.drift.", "future.drift.", "start.effects")
    # The regression is a plain linear map in format 5, and in 6 with covariates or a likelihood.
    # Before that there is none, and the linear path stands in.
    has_covariates = network.past or network.future or network.static
    is_linear = version < 6 or (
        version == 6 and (has_covariates or type(network.readout) is not Output)
    )
    if network.start is not None and is_linear:
        source = {5: "linear_start", 6: "start.shared"}.get(version, "linear_path.weight")
        linear = take(source)
        if version < 5:
            state[source] = linear
        n_extra = network.start.shared.shape[1] - network.lookback
        state["start.shared"] = F.pad(linear, (0, n_extra))
        add(0, "start.own")

    faults = [f"lacks `{name}`" for name in wanted if name not in state]
    for name, weight in state.items():
        if name not in wanted:
            faults.append(f"has an unknown `{name}`")
        elif weight.shape != wanted[name].shape:
            shapes = tuple(weight.shape), tuple(wanted[name].shape)
            faults.append(f"has `{name}` of shape {shapes[0]}, not {shapes[1]}")
    if faults:
        raise _damaged(version, faults)
    return state


def _damaged(version: int, faults: list[str]) -> ValueError:
    return ValueError(
        f"The saved model (format {version}) {', '.join(faults)}. It is damaged, or its weights "
        "belong to a model with other arguments or columns. Restore the file, or fit again."
    )
