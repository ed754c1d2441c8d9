from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from freeformer_forecast.nn.outputs import Output
from freeformer_forecast.training.loading import BatchIndices
from freeformer_forecast.training.loss import batch_loss
from freeformer_forecast.training.plan import hold_out
from freeformer_forecast.training.subsets import draw_variates
from freeformer_forecast.training.windows import Batch, Shape, Table, Windows


def counting_windows(lengths, shape):
    """Each value is its own row number over all the series."""
    parts = np.split(np.arange(sum(lengths), dtype=float)[:, None], np.cumsum(lengths)[:-1])
    return Windows([Table(part, np.arange(len(part) - shape.length + 1)) for part in parts], shape)


@given(
    extras=st.lists(st.integers(0, 150), min_size=1, max_size=12),
    shape=st.builds(Shape, st.integers(1, 10), st.integers(0, 3), st.integers(1, 10)),
)
def test_held_out_targets_are_never_training_targets(extras, shape):
    windows = counting_windows([shape.length + extra for extra in extras], shape)
    masks = hold_out(windows)
    if masks is None:
        assert len(extras) < 8 and np.mean(extras) < 2 * shape.horizon + 2
        return
    training, held = (
        set(windows[np.flatnonzero(mask)].future_target.ravel().tolist()) for mask in masks
    )
    assert training and held and not training & held


def test_no_window_runs_from_one_series_into_the_next():
    windows = counting_windows([5, 6], Shape(2, 1, 2))
    batch = windows[np.arange(len(windows))]
    assert batch.past_target[..., 0].tolist() == [[0, 1], [5, 6], [6, 7]]
    assert batch.future_target[..., 0].tolist() == [[3, 4], [8, 9], [9, 10]]


def test_windows_share_the_series_memory():
    values = np.zeros((1000, 3))
    assert Windows([Table(values, np.arange(900))], Shape(50, 0, 50)).target is values


def test_the_loss_weights_step_t_by_its_inverse_root_and_skips_gaps():
    target = torch.tensor([2.0, 4, torch.nan, 8]).view(1, 4, 1)
    batch = Batch(target, future_target=target, unit=torch.full((1, 1, 1), 2.0))
    loss = batch_loss(Output(), torch.zeros(1, 4, 1, 1), batch)
    assert float(loss) == pytest.approx((1 + 2 / 2**0.5 + 4 / 2) / 4)


@given(count=st.integers(4, 60), size=st.integers(2, 4), epoch=st.integers(0, 5))
def test_two_processes_split_the_batches_that_one_would_take(count, size, epoch):
    def batches(rank, world_size):
        place = {"rank": rank, "world_size": world_size}
        draw = partial(draw_variates, 9, size, 2)
        indices = BatchIndices(lambda: count, size, 7, seed=3, endless=True, draw=draw, **place)
        indices.set_epoch(epoch)
        return [np.column_stack(batch).tolist() for batch in indices]

    for whole, first, second in zip(batches(0, 1), batches(0, 2), batches(1, 2), strict=True):
        assert sorted(whole) == sorted([*first, *second])
