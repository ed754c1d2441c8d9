"""Which series lead which, and by how many steps? The plot is saved to leaders.png."""

from darts import TimeSeries
from darts.metrics import mae
from generated import river

from freeformer_forecast import FreEformerModel

gauges = TimeSeries.from_dataframe(river())
test = {"start": gauges.time_index[-200], "forecast_horizon": 2, "retrain": False, "metric": mae}

for attention in ("softmax", "enhanced"):
    model = FreEformerModel(output_chunk_length=2, attention=attention, random_state=0)
    errors = model.fit(gauges[:-200]).backtest(
        gauges, metric_kwargs={"component_reduction": None}, **test
    )
    print(f"Two days ahead at the port, with {attention} attention: MAE {errors[3]:.2f}")

report = model.explain_attention(gauges)
print(report.leaders.round(2))
report.plot().savefig("leaders.png")
