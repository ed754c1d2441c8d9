"""Find a network's self-attention layers, and give each the learned term."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import nn

from freeformer_forecast.nn.attention import LearnedTerm
from freeformer_forecast.retrofit.adapters import ADAPTERS, Adapter, Call, is_same
from freeformer_forecast.retrofit.start import starting_logits

Network = TypeVar("Network", bound=nn.Module)
Filter = str | Sequence[str] | Callable[[str, nn.Module], bool]


def enhance_attention[Network: nn.Module](
    network: Network, example_inputs: Any, include: Filter = "*", *, data: Any = None
) -> Network:
    """Give the self-attention layers of ``network`` FreEformer's learned term, in place.

    The layers keep their weights and names. Each gains one tokens × tokens parameter, so make
    the optimiser afterwards. Cross-attention is left alone.

    Parameters
    ----------
    network
        A torch module that uses ``torch.nn.MultiheadAttention``, neuralforecast's
        ``FullAttention`` or ``_ScaledDotProductAttention``, or basicts' ``MultiHeadAttention``.
    example_inputs
        What to call it with once, to count each layer's tokens: one argument, a tuple of them,
        or a dict of keyword arguments.
    include
        Which layers to change: a pattern for their names, such as ``"encoder.layers.0.*"``, a
        list of patterns, or a function of the name and the layer.
    data
        Training rows of the variates: a frame, a Darts series or an array (rows, variates). A
        layer with one token for each variate then starts from the links to each variate's
        leaders, as FreEformer does, and not from noise. The columns must be in the tokens' order.
    """
    candidates = {
        name: (layer, adapter)
        for name, layer in network.named_modules()
        for adapter in ADAPTERS
        if adapter.fits(layer)
    }
    chosen = {name: pair for name, pair in candidates.items() if _passes(include, name, pair[0])}
    calls = _record_calls(network, example_inputs, chosen) if chosen else {}
    calls = {name: seen for name, seen in calls.items() if seen and None not in seen}
    if not calls:
        raise ValueError(
            "Found no self-attention to enhance. "
            + (
                f"Of the attention layers {list(candidates)}, none both passes `include` and "
                "attends to its own input on the example."
                if candidates
                else f"Supported are {[adapter.replaces for adapter in ADAPTERS]}, each only once."
            )
        )
    for name, seen in calls.items():
        if len(counts := {call.n_tokens for call in seen if call}) > 1:
            raise ValueError(
                f"The layer {name!r} gets {sorted(counts)} tokens in one pass, and enhanced "
                "attention needs a fixed count. Leave it out with `include`."
            )
        chosen[name][1].check(chosen[name][0], name)
    counts = {call.n_tokens for seen in calls.values() for call in seen if call}
    start = None if data is None else starting_logits(data, counts)

    for name, (call, *_) in calls.items():
        assert call is not None
        layer, adapter = chosen[name]
        # A change of class keeps the parameters' names, and every reference to the layer.
        layer.__class__ = adapter
        layer.learned = LearnedTerm(call.n_tokens).to(call.like).train(layer.training)
        if start is not None and len(start) == call.n_tokens:
            layer.learned.load_state_dict({"logits": start})
        if isinstance(layer, nn.MultiheadAttention):
            # With this flag set, TransformerEncoderLayer runs a fused kernel and never calls it.
            layer._qkv_same_embed_dim = False
    for encoder in network.modules():
        if not isinstance(encoder, nn.TransformerEncoder):
            continue
        if any(isinstance(layer, Adapter) for layer in encoder.modules()):
            encoder.use_nested_tensor = False
    return network


def _passes(include: Filter, name: str, layer: nn.Module) -> bool:
    if callable(include):
        return include(name, layer)
    patterns = [include] if isinstance(include, str) else include
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _record_calls(
    network: nn.Module, example: Any, layers: dict[str, tuple[nn.Module, type[Adapter]]]
) -> dict[str, list[Call | None]]:
    """Run the example without changing any state. None stands for a cross-attention call."""
    calls: dict[str, list[Call | None]] = {name: [] for name in layers}

    def arguments_of(layer: nn.Module, args: Any, kwargs: Any) -> list[Any]:
        bound = signature(layer.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def record(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        calls[name].append(layers[name][1].inspect(layer, *arguments_of(layer, args, kwargs)))

    def record_crossing(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_same(*arguments_of(layer, args, kwargs)[:2]):
            calls[name].append(None)

    with ExitStack() as undo, torch.no_grad():
        for name, (layer, adapter) in layers.items():
            hooks = [(layer, record)]
            # A layer that gets projections cannot tell where they came from, but its parent can.
            parent = network.get_submodule(name.rpartition(".")[0])
            if type(parent).__name__ == adapter.projected_by:
                hooks.append((parent, record_crossing))
            for module, hook in hooks:
                handle = module.register_forward_pre_hook(partial(hook, name), with_kwargs=True)
                undo.callback(handle.remove)
        for module in network.modules():
            undo.callback(setattr, module, "training", module.training)
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        network.eval()
        if (
            isinstance(example, Mapping)
            and example.keys() <= signature(network.forward).parameters.keys()
        ):
            network(**example)
        else:
            network(*example if isinstance(example, tuple | list) else [example])
    return calls
