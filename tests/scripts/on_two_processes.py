"""Run by torchrun. Each process writes what it ended with."""

import os
import pickle
from pathlib import Path

from synthetic import forecaster, model, panel, ringing, ts

FRAMES = [ringing(300, seed=seed) for seed in range(3)]
OPTIONS = {"dropout": 0, "pretrained": False}

if __name__ == "__main__":
    rank = os.environ["RANK"]
    trainer = {"strategy": "ddp", "accelerator": "cpu", "devices": 2}
    series = [ts(frame) for frame in FRAMES]
    darts = model(pl_trainer_kwargs=trainer, **OPTIONS).fit(series, verbose=False)
    # With no seed, and an uneven split of each batch.
    sktime = forecaster(pl_trainer_kwargs=trainer, random_state=None, batch_size=33).fit(
        panel(dict(enumerate(FRAMES)))
    )
    darts.save(f"darts-{rank}.pt")
    sktime.save(f"sktime-{rank}")
    results = {
        "weights": [darts.network.state_dict(), sktime.model_.network.state_dict()],
        "darts": darts.predict(6, series),
        "sktime": sktime.predict(6),
    }
    Path(f"results-{rank}.pkl").write_bytes(pickle.dumps(results))
