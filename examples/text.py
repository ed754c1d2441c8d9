"""Text beside numbers: each day's note becomes an embedding, which is a past covariate.

pip install "freeformer_forecast[text]"
"""

import numpy as np
from darts import TimeSeries
from darts.metrics import mae
from sentence_transformers import SentenceTransformer

from freeformer_forecast import FreEformerModel

rng = np.random.default_rng(0)
calm = ["A quiet day at the depot.", "All lorries left on time.", "The canteen has a new menu."]
trouble = ["Drivers vote to strike.", "The union calls a walkout.", "Staff will stop work soon."]
is_trouble = rng.random(1200) < 0.15
notes = np.where(is_trouble, rng.choice(trouble, 1200), rng.choice(calm, 1200))
# Deliveries fall two days after a note of trouble.
deliveries = TimeSeries.from_values(100 - 30 * np.roll(is_trouble, 2) + rng.normal(0, 2, 1200))

# A text belongs on the row at which it could first be read, whatever time it is about.
encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
distinct, rows = np.unique(notes, return_inverse=True)
text = TimeSeries.from_values(encoder.encode(distinct.tolist())[rows])

for name, past in {"without the notes": None, "with the notes": text}.items():
    model = FreEformerModel(output_chunk_length=2, random_state=0)
    model.fit(deliveries[:1000], past_covariates=past)
    error = model.backtest(deliveries, start=1000, forecast_horizon=2, retrain=False, metric=mae)
    print(f"MAE {name}: {error:.2f}")
