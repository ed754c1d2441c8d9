"""How long to train, on which windows, and in what batches."""

from dataclasses import dataclass

import numpy as np

from freeformer_forecast.config import NARROW_VARIATES
from freeformer_forecast.training.windows import Array, BatchSource, Windows, fixed_sample

TOKENS_PER_BATCH = 768
MAX_BATCH = 128
SUBSET_VARIATES = 16
STEPS_PER_EPOCH = (24, 64)
SEARCH_EPOCHS = 20
REFIT_SHARE = 0.25
# With nothing to validate on, the data is tiny, and more steps would only learn it by heart.
BLIND_EPOCHS = 3
HOLD_OUT_SHARE = 0.15
VALIDATION_TOKENS = 8_192
VALIDATION_WINDOWS = (32, 1_024)


@dataclass(frozen=True)
class Plan:
    """One fit. With ``steps_per_epoch``, an epoch is that many batches instead of a full pass."""

    training: BatchSource
    validation: BatchSource | None
    batch_size: int
    epochs: int
    steps_per_epoch: int | None = None
    refit: BatchSource | None = None
    """If ``validation`` was held out: ``training`` followed by all other windows, to end on."""
    stretches: float | None = None
    """The independent stretches of data in ``validation``, if the search is to choose a hedge."""
    subset_size: int | None = None
    """How many of its variates a training window holds, if not all."""

    @property
    def is_automatic(self) -> bool:
        return self.steps_per_epoch is not None


def automatic_batch_size(n_windows: int, n_variates: int) -> int:
    """About the same number of tokens in every batch, and at least eight batches in a pass."""
    fewest = min(4, max(1, 4 * TOKENS_PER_BATCH // n_variates))
    return max(fewest, min(TOKENS_PER_BATCH // n_variates, MAX_BATCH, n_windows // 8))


def _stretches(n_rows: int, summary: Windows) -> float:
    """Roughly how many independent forecasts the rows hold, given that variates move together."""
    return n_rows / summary.horizon * summary.n_variates**0.5


def automatic_epoch(n_windows: int, summary: Windows) -> int:
    """More steps for more independent stretches of data, and for covariates to learn."""
    steps = (4 if summary.has_covariates else 2) * _stretches(n_windows, summary) ** 0.5
    return int(np.clip(steps, *STEPS_PER_EPOCH))


def hold_out(windows: Windows) -> tuple[Array, Array] | None:
    """Masks for training and for each series' newest windows, which share no target value."""
    counts = np.bincount(windows.owners)
    held = np.ceil(HOLD_OUT_SHARE * counts).astype(int)
    first_held = windows.starts[np.minimum(np.cumsum(counts) - held, len(windows) - 1)]
    lead = first_held[windows.owners] - windows.starts
    training, validation = lead >= windows.horizon, lead <= 0
    if training.sum() < len(windows) / 3:
        if len(counts) < 8:
            return None
        # Many short series: hold out whole ones.
        validation = windows.owners % round(1 / HOLD_OUT_SHARE) == 1
        training = ~validation
    return (training, validation) if training.any() and validation.any() else None


def _sample_for_validation(source: BatchSource | None) -> BatchSource | None:
    if not isinstance(source, Windows):
        return source
    count = np.clip(VALIDATION_TOKENS // source.n_variates, *VALIDATION_WINDOWS)
    return source.subset(np.sort(fixed_sample(source, count)))


def make_plan(
    training: BatchSource,
    validation: BatchSource | None,
    summary: Windows,
    *,
    epochs: int | None,
    batch_size: int | None,
    may_hedge: bool,
    may_subset: bool,
) -> Plan:
    """Follow ``epochs`` if given. Otherwise take short epochs, and hold out data to stop on.

    ``summary`` is the training windows, or a sample of them if they come from elsewhere.
    ``may_subset`` says that nothing needs every variate in a training batch.
    """
    subset_size = None
    is_wide = isinstance(training, Windows) and summary.n_variates > NARROW_VARIATES
    if may_subset and is_wide and epochs is None and batch_size is None:
        subset_size = SUBSET_VARIATES
    width = subset_size or summary.n_variates
    n_samples = len(training) * summary.n_variates // width
    batch_size = batch_size or automatic_batch_size(n_samples, width)
    if epochs is not None:
        return Plan(training, validation, batch_size, epochs)
    steps_per_epoch = automatic_epoch(len(training), summary)
    refit = None
    if validation is None and isinstance(training, Windows) and (masks := hold_out(training)):
        refit = training.subset(np.argsort(~masks[0], kind="stable"))
        training, validation = training.subset(masks[0]), training.subset(masks[1])
    epochs = BLIND_EPOCHS if validation is None else SEARCH_EPOCHS
    if refit is not None:
        epochs += round(REFIT_SHARE * SEARCH_EPOCHS)
    stretches = None
    if may_hedge and validation is not None:
        stretches = _stretches(len(validation) + summary.horizon, summary)
    validation = _sample_for_validation(validation)
    return Plan(
        training,
        validation,
        batch_size,
        epochs,
        steps_per_epoch,
        refit,
        stretches,
        subset_size,
    )
