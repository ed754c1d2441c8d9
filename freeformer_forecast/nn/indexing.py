"""Indexing through `index_select`, which is many times as fast on the CPU.

On a GPU its gradient differs from run to run, so plain indexing serves there.
"""

from torch import Tensor


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    if table.is_cuda:
        return table[rows]
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def take_steps(values: Tensor, steps: Tensor) -> Tensor:
    if values.is_cuda:
        return values[..., steps]
    return values.flatten(0, -2).index_select(1, steps).unflatten(0, values.shape[:-1])
