"""Export a Darts model to ONNX."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from darts.utils.onnx.inference import ONNX_SPEC_METADATA_KEY, OnnxModelSpec

from freeformer_forecast.darts.tables import Reader
from freeformer_forecast.export import export_onnx


def to_onnx(model: Any, path: Path, **options: Any) -> None:
    network, facts, sample = model.network, model.model.facts, model.train_sample
    clock = Reader(facts, model.time_zone, learn=False).clock
    columns = {kind: layouts[0] for kind, layouts in facts["columns"].items() if layouts}
    outputs = options.get("output_names") or ["forecast"]
    export_onnx(
        network,
        path,
        clock=clock,
        dtype=torch.float64 if sample.past_target.itemsize > 4 else torch.float32,
        static_rows=1 if sample.static_covariates is None else len(sample.static_covariates),
        metadata={"columns": columns, ONNX_SPEC_METADATA_KEY: _darts_spec(model, outputs)},
        **options,
    )


def _darts_spec(model: Any, outputs: list[str]) -> dict[str, Any]:
    """What Darts' `run_onnx_prediction` reads."""
    has_time = model.model.facts["clock"] is not None
    foreign = ["future_covariates"] * model.uses_future_covariates + ["last_time"] * has_time
    if foreign:
        # Darts passes these entries on as arguments, so its error quotes this one.
        refusal = (
            f"run_onnx_prediction cannot supply {' and '.join(foreign)} as this graph needs. "
            "Call session.run with the inputs that help(FreEformerModel.to_onnx) lists."
        )
        return {refusal: None}
    inputs = ["past_target"] + ["past_covariates"] * model.uses_past_covariates
    inputs += ["static_covariates"] * model.uses_static_covariates
    spec = OnnxModelSpec(
        input_chunk_length=model.input_chunk_length,
        output_chunk_length=model.output_chunk_length,
        output_chunk_shift=model.output_chunk_shift,
        uses_past_covariates=model.uses_past_covariates,
        uses_future_covariates=False,
        uses_static_covariates=model.uses_static_covariates,
        likelihood_parameter_names=model.likelihood and model.likelihood.parameter_names,
        feature_input_names=inputs,
        input_names=inputs,
        output_names=list(outputs),
    )
    return asdict(spec)
