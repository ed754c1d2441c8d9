"""Print the attention's ranks, and save attention.png and spectrum.png."""

from darts import TimeSeries
from generated import sites

from freeformer_forecast import FreEformerModel, plot_spectrum

series = TimeSeries.from_dataframe(sites())
report = FreEformerModel(random_state=0).fit(series).explain_attention(series)
print(report.ranks.round(2))
report.plot().savefig("attention.png")
plot_spectrum(series).savefig("spectrum.png")
