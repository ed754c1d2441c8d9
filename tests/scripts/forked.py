"""Train on two forked processes, as a notebook would, and save the result."""

from scripts.killed import OPTIONS, PLACE, SERIES
from synthetic import model

if __name__ == "__main__":
    trainer = {"strategy": "ddp_fork", "accelerator": "cpu", "devices": 2}
    trained = model(save_checkpoints=True, pl_trainer_kwargs=trainer, **OPTIONS, **PLACE)
    trained.fit(SERIES, verbose=False).save("forked.pt")
