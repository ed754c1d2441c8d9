"""The stages of a search for weights, as its validation losses steer them."""

from dataclasses import dataclass, field

# A stage ends once its latest third has gained less than this share of the loss.
LEAST_GAIN = 0.002
PATIENCE = 3
MIRRORED_PATIENCE = 2
MIRRORED_EPOCHS = 10
PAPER_PATIENCE = 8


@dataclass
class Search:
    """A search may first train on mirrored windows too, then on plain ones, and then refit."""

    is_mirroring: bool = False
    toll: float = 0.0
    """The share of the loss by which later weights must beat the mirrored ones."""
    losses: list[float] = field(default_factory=list)
    n_mirrored_losses: int = 0
    """How many of ``losses`` the mirrored stage had when it ended."""
    refit_from: int | None = None

    @property
    def best_epochs(self) -> int:
        return min(range(len(self.losses)), key=self.losses.__getitem__, default=0)

    def record(self, loss: float) -> bool:
        """Take a validation loss, and say whether it is the best so far."""
        self.losses.append(loss + self.toll * abs(loss) * bool(self.n_mirrored_losses))
        return self.best_epochs == len(self.losses) - 1

    def _is_level(self, recent: int, gain: float) -> bool:
        earlier = min(self.losses[:-recent], default=None)
        return earlier is not None and min(self.losses[-recent:]) >= earlier - gain * abs(earlier)

    def end_mirroring_if_due(self, epochs_done: int) -> None:
        is_due = epochs_done >= MIRRORED_EPOCHS or self._is_level(MIRRORED_PATIENCE, LEAST_GAIN)
        if self.is_mirroring and is_due and self.refit_from is None:
            self.is_mirroring, self.n_mirrored_losses = False, len(self.losses)

    @property
    def has_stalled(self) -> bool:
        n_plain = len(self.losses) - self.n_mirrored_losses
        if self.is_mirroring or n_plain < PATIENCE:
            return False
        return self._is_level(max(PATIENCE, n_plain // 3), LEAST_GAIN)

    @property
    def has_stalled_as_published(self) -> bool:
        return self._is_level(PAPER_PATIENCE, 0)

    def start_refit(self, epochs_done: int) -> None:
        """The refit goes on as the best weights were trained."""
        self.refit_from = epochs_done
        self.is_mirroring |= self.best_epochs < self.n_mirrored_losses
