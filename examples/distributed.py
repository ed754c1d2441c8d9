"""Train on several processes. Each ends with the same model, and the first saves it.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 distributed.py
"""

import os

from darts import TimeSeries
from generated import sites

from freeformer_forecast import FreEformerModel

per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
nodes = int(os.environ.get("WORLD_SIZE", 1)) // per_node
trainer = {"strategy": "ddp", "accelerator": "cpu", "devices": per_node, "num_nodes": nodes}

series = [TimeSeries.from_dataframe(sites(20, seed)) for seed in range(3)]
model = FreEformerModel(random_state=0, pl_trainer_kwargs=trainer).fit(series)
model.save("distributed.pt")
print(f"Process {os.environ.get('RANK', 0)} forecasts {len(model.predict(24, series))} series")
