"""Train with checkpoints, and die by SIGKILL in the middle of the third epoch."""

import signal

from pytorch_lightning import Callback, Trainer
from synthetic import model, ts, waves

SERIES = ts(waves(400, period=17))
OPTIONS = {"n_epochs": None, "dropout": 0}
PLACE = {"model_name": "run", "work_dir": "checkpoints"}

if __name__ == "__main__":

    def die(self, trainer: Trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (2, 5):
            signal.raise_signal(signal.SIGKILL)

    # Patched in, so that the saved model holds no callback that would kill the resumed run.
    Callback.on_train_batch_end = die
    model(
        save_checkpoints=True, pl_trainer_kwargs={"callbacks": [Callback()]}, **OPTIONS, **PLACE
    ).fit(SERIES, verbose=False)
