"""A model's state as JSON and safetensors, under one checksum.

Pickled, numpy's and pandas' objects name private classes, and stop opening when those move. So
only what has no plain form is left to pickle, such as a loss, a callback or Darts' encoders.
"""

import dataclasses
import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from darts import TimeSeries
from darts.utils.data.torch_datasets.utils import TorchTrainingSample
from pandas.tseries.frequencies import to_offset

from freeformer_forecast.version import FORMAT_VERSION, __version__


class Content(TypedDict):
    format_version: int
    json: str
    safetensors: bytes
    sha256: str
    objects: list[Any]


def _series_parts(series: TimeSeries) -> dict[str, Any]:
    return {
        "times": series.time_index,
        "values": series.all_values(copy=False),
        "components": series.components.tolist(),
        "static_covariates": series.static_covariates,
        "hierarchy": series.hierarchy,
        "metadata": series.metadata,
    }


def _stamps_parts(index: pd.DatetimeIndex) -> list[Any]:
    # A name says nothing of an offset's holidays or opening hours.
    try:
        is_named = to_offset(index.freqstr) == index.freq
    except TypeError, ValueError:
        is_named = False
    return [index.asi8, str(index.dtype), index.freqstr if is_named else index.freq, index.name]


def _stamps(parts: list[Any]) -> pd.DatetimeIndex:
    counts, dtype, frequency, name = parts
    return pd.DatetimeIndex(counts, dtype=dtype, freq=frequency, name=name)


def _generator_parts(generator: np.random.RandomState) -> tuple[Any, ...]:
    name, key, *others = generator.get_state()
    return name, np.asarray(key, np.int64), *others


def _generator(parts: Any) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(parts)
    return generator


# How to take each type apart, and how to put it together. Files hold the types' names.
_FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: (list, tuple),
    OrderedDict: (dict, OrderedDict),
    pd.DataFrame: (
        lambda frame: frame.to_dict("tight"),
        lambda parts: pd.DataFrame.from_dict(parts, "tight"),
    ),
    np.random.RandomState: (_generator_parts, _generator),
    pd.RangeIndex: (
        lambda index: [index.start, index.stop, index.step, index.name],
        lambda parts: pd.RangeIndex(*parts[:3], name=parts[3]),
    ),
    pd.DatetimeIndex: (_stamps_parts, _stamps),
    TimeSeries: (_series_parts, lambda parts: TimeSeries(**parts)),
    TorchTrainingSample: (dataclasses.asdict, lambda parts: TorchTrainingSample(**parts)),
}
_ARRAY_TYPES = ("bool", "int32", "int64", "float16", "float32", "float64")


def _checksum(text: str, tensors: bytes) -> str:
    return hashlib.sha256(text.encode() + tensors).hexdigest()


def pack(state: dict[str, Any]) -> Content:
    tensors: dict[str, torch.Tensor] = {}
    objects: list[Any] = []

    def plain(value: Any) -> Any:
        """JSON's own types stay. Any other value becomes {"$kind": parts}."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return [plain(one) for one in value]
        if kind is dict and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: plain(one) for key, one in value.items()}
        if kind in _FORMS:
            return {f"${kind.__name__}": plain(_FORMS[kind][0](value))}
        if kind is torch.Tensor:
            name = str(len(tensors))
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"$tensor": name}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype in _ARRAY_TYPES:
            return {"$array": plain(torch.from_numpy(np.array(value)))}
        objects.append(value)
        return {"$object": len(objects) - 1}

    text = json.dumps({"__version__": __version__, "state": plain(state)})
    data = safetensors.torch.save(tensors)
    return Content(
        format_version=FORMAT_VERSION,
        json=text,
        safetensors=data,
        sha256=_checksum(text, data),
        objects=objects,
    )


def unpack(content: Content) -> dict[str, Any]:
    if _checksum(content["json"], content["safetensors"]) != content["sha256"]:
        raise ValueError(
            "The saved model is damaged: its checksum is wrong. Copy or save it again."
        )
    tensors = safetensors.torch.load(content["safetensors"])
    readers: dict[str, Callable[[Any], Any]] = {
        **{f"${kind.__name__}": join for kind, (_, join) in _FORMS.items()},
        "$tensor": lambda name: tensors[name].clone(),
        "$array": lambda tensor: tensor.numpy()[()],
        "$object": content["objects"].__getitem__,
    }

    def restored(entries: dict[str, Any]) -> Any:
        key = next(iter(entries), "")
        return readers[key](entries[key]) if key.startswith("$") else entries

    return json.loads(content["json"], object_hook=restored)["state"]
