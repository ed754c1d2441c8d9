"""Indexing that is fast on the CPU. There, torch's own copies one number at a time."""

from torch import Tensor


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """``table[rows]``."""
    if table.is_cuda:
        # There, the gradient of `index_select` differs from run to run.
        return table[rows]
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def take_steps(values: Tensor, steps: Tensor) -> Tensor:
    """``values[..., steps]``."""
    return values.flatten(0, -2).index_select(1, steps).unflatten(0, values.shape[:-1])
