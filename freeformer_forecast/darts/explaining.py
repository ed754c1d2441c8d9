"""Hand a model's windows to the diagnostics, which are imported only when they are needed."""

from typing import TYPE_CHECKING

import pandas as pd

from freeformer_forecast.darts.inference_data import InferenceSet
from freeformer_forecast.darts.private import stamps
from freeformer_forecast.darts.tables import Reader, values_of
from freeformer_forecast.nn import FreEformer

if TYPE_CHECKING:
    from freeformer_forecast.diagnostics import AttentionReport, ForecastReport


def attention(network: FreEformer, reader: Reader, dataset: InferenceSet) -> AttentionReport:
    from freeformer_forecast.diagnostics import explain

    group, *others = dataset.groups()
    if others:
        raise ValueError("The series have different columns. Explain them one at a time.")
    names = dataset.recipients[0].template.components.tolist()
    past_names = reader.matchers["past_covariates"].names
    return explain(network.eval(), dataset.inputs_as_given(group), names, past_names)


def forecasts(network: FreEformer, reader: Reader, dataset: InferenceSet) -> list[ForecastReport]:
    from freeformer_forecast.diagnostics import explain_forecast

    reports, rows = [], slice(-dataset.shape.lookback, None)
    for number, recipient in enumerate(dataset.recipients):
        series = recipient.template
        report = explain_forecast(
            network.eval(),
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
