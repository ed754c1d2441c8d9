"""Hand a model's windows to the diagnostics, which are imported only when they are needed."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from freeformer_forecast.darts.inference_data import InferenceSet
from freeformer_forecast.darts.private import stamps
from freeformer_forecast.darts.tables import Reader, values_of

if TYPE_CHECKING:
    from freeformer_forecast.diagnostics import AttentionReport, ForecastReport


def _reader(model: Any) -> Reader:
    return Reader(model.model.facts, model.time_zone, learn=False)


def attention(model: Any, dataset: InferenceSet) -> "AttentionReport":
    from freeformer_forecast.diagnostics import explain

    group, *others = dataset.groups()
    if others:
        raise ValueError("The series have different columns. Explain them one at a time.")
    names = dataset.recipients[0].template.components.tolist()
    past_names = _reader(model).matchers["past_covariates"].names
    return explain(model.network.eval(), dataset.inputs_as_given(group), names, past_names)


def forecasts(model: Any, dataset: InferenceSet) -> list["ForecastReport"]:
    from freeformer_forecast.diagnostics import explain_forecast

    reader, reports, rows = _reader(model), [], slice(-dataset.shape.lookback, None)
    for number, recipient in enumerate(dataset.recipients):
        series = recipient.template
        report = explain_forecast(
            model.network.eval(),
            dataset.inputs_as_given([number]),
            dataset.n,
            history=pd.DataFrame(values_of(series, rows), stamps(series)[rows], series.components),
            times=recipient.times,
            past_names=reader.matchers["past_covariates"].names,
            future_names=reader.matchers["future_covariates"].names,
            clock=reader.clock,
        )
        reports.append(report)
    return reports
