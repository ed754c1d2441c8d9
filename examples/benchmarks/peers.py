"""The models that the benchmarks compare, each set up as well as we know how."""

import torch
from darts import models
from pytorch_lightning.callbacks import EarlyStopping


class KeepBestEpoch(EarlyStopping):
    """Early stopping that ends on the best epoch's weights."""

    def __init__(self):
        super().__init__("val_loss", patience=3, check_on_train_epoch_end=False)
        self.best_weights = None

    def on_validation_end(self, trainer, pl_module):
        super().on_validation_end(trainer, pl_module)
        if not self.wait_count:
            self.best_weights = {name: w.clone() for name, w in pl_module.state_dict().items()}

    def on_fit_end(self, trainer, pl_module):
        pl_module.load_state_dict(self.best_weights)


DARTS_PEERS = {
    "dlinear": "DLinearModel",
    "tide": "TiDEModel",
    "tsmixer": "TSMixerModel",
    "nhits": "NHiTSModel",
}
NEURALFORECAST_PEERS = {"itransformer": "iTransformer", "patchtst": "PatchTST"}


def darts_peer(name, lookback, horizon, *, rows, has_covariates=False, **options):
    """A Darts network with RevIN, an L1 loss, a decaying rate and its best validation epoch."""
    settings = {
        "n_epochs": 30,
        "use_reversible_instance_norm": True,
        "loss_fn": torch.nn.L1Loss(),
        "lr_scheduler_cls": torch.optim.lr_scheduler.ExponentialLR,
        "lr_scheduler_kwargs": {"gamma": 0.7 if rows > 5000 else 0.95},
        "pl_trainer_kwargs": {"callbacks": [KeepBestEpoch()], "enable_model_summary": False},
    }
    if name == "dlinear":
        # Weights per variate overfit, but Darts needs them to use covariates.
        settings["shared_weights"] = not has_covariates
    return getattr(models, DARTS_PEERS[name])(lookback, horizon, **settings | options)


def neuralforecast_peer(name, lookback, horizon, *, n_variates, seed, **options):
    """A neuralforecast Transformer at about its paper's size for small data, stopped early."""
    from neuralforecast import models as nixtla

    settings = {
        "itransformer": {
            "n_series": n_variates,
            "hidden_size": 256,
            "d_ff": 256,
            "learning_rate": 3e-4,
            "batch_size": n_variates,
            "windows_batch_size": 32,
        },
        "patchtst": {
            "hidden_size": 16,
            "n_heads": 4,
            "linear_hidden_size": 128,
            "learning_rate": 1e-3,
            "windows_batch_size": 256,
        },
    }[name] | {
        "max_steps": 1500,
        "val_check_steps": 100,
        "early_stop_patience_steps": 3,
        "random_seed": seed,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return getattr(nixtla, NEURALFORECAST_PEERS[name])(horizon, lookback, **settings | options)
