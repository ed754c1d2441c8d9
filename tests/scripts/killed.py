"""Train with checkpoints, and die in the third epoch by the signal that the argument numbers."""

import signal
import sys

from pytorch_lightning import Callback, Trainer
from synthetic import model, ringing, ts

SERIES = ts(ringing(400))
OPTIONS = {"dropout": 0, "pretrained": False}
PLACE = {"model_name": "run", "work_dir": "checkpoints"}

if __name__ == "__main__":

    def die(self, trainer: Trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (2, 3):
            signal.raise_signal(int(sys.argv[1]))

    # Patched in, so that the saved model holds no callback that would kill the resumed run.
    Callback.on_train_batch_end = die
    model(
        save_checkpoints=True, pl_trainer_kwargs={"callbacks": [Callback()]}, **OPTIONS, **PLACE
    ).fit(SERIES, verbose=False)
