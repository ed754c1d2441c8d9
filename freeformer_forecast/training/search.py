"""The course of a search for weights, as its validation losses steer it."""

from dataclasses import dataclass, field

# A search ends once its latest third has gained less than this share of the loss.
LEAST_GAIN = 0.002
PATIENCE = 3
PAPER_PATIENCE = 8


@dataclass
class Search:
    """The losses of the starting weights and of each epoch, which a refit may follow."""

    losses: list[float] = field(default_factory=list)
    refit_from: int | None = None

    @property
    def best_epochs(self) -> int:
        return min(range(len(self.losses)), key=self.losses.__getitem__, default=0)

    def record(self, loss: float) -> bool:
        """Take a validation loss, and say whether it is the best so far."""
        self.losses.append(loss)
        return self.best_epochs == len(self.losses) - 1

    def _is_level(self, recent: int, gain: float) -> bool:
        earlier = min(self.losses[:-recent], default=None)
        return earlier is not None and min(self.losses[-recent:]) >= earlier - gain * abs(earlier)

    @property
    def has_stalled(self) -> bool:
        return self._is_level(max(PATIENCE, len(self.losses) // 3), LEAST_GAIN)

    @property
    def has_stalled_as_published(self) -> bool:
        return self._is_level(PAPER_PATIENCE, 0)
