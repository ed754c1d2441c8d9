"""The fit itself, in plain torch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from freeformer_forecast.config import TrainingConfig
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.rolling import roll
from freeformer_forecast.nn.sampling import sample_paths
from freeformer_forecast.training import fit_arrays
from freeformer_forecast.training.plan import resolve_fit
from freeformer_forecast.training.windows import Shape, Table, Windows


def numbered(lengths, shape):
    """Windows whose values are 1000 × the table's number + the row's."""
    tables = [Table(1000.0 * n + np.arange(rows)[:, None]) for n, rows in enumerate(lengths)]
    return Windows(tables, shape).with_targets()


shapes = st.builds(Shape, st.integers(1, 30), st.integers(0, 3), st.integers(1, 9))
panels = st.lists(st.integers(6, 60), min_size=1, max_size=4)


@given(panels, shapes)
def test_a_window_holds_its_own_series_rows_and_is_padded_outside_them(lengths, shape):
    windows = numbered(lengths, shape)
    batch = windows[np.arange(len(windows))]
    values = torch.cat([batch.inputs.past_target, batch.future_target], 1)[..., 0].numpy()
    steps = np.r_[-shape.lookback : 0, shape.shift : shape.shift + shape.horizon]
    rows = (windows.origins - windows.firsts[windows.owners])[:, None] + steps
    inside = (rows >= 0) & (rows < np.array(lengths)[windows.owners, None])
    expected = np.where(inside, 1000 * windows.owners[:, None] + rows, np.nan)
    np.testing.assert_array_equal(values, expected)


@given(panels, shapes)
def test_no_held_out_value_is_seen_in_training(lengths, shape):
    network = FreEformer(1, shape.lookback, shape.horizon, output_chunk_shift=shape.shift)
    plan = resolve_fit(network, numbered([*lengths, 60], shape), None, TrainingConfig(), 0)
    training, held_out = (part[np.arange(len(part))] for part in (plan.training, plan.held_out))
    seen = torch.cat([training.inputs.past_target, training.future_target], 1).flatten()
    assert not np.isin(held_out.future_target, seen).any()
    assert not np.isin(held_out.future_target, plan.training.visible()).any()


def test_more_data_and_more_effort_get_more_steps():
    def steps(rows, effort):
        windows, config = numbered([rows], Shape(8, 0, 2)), TrainingConfig(effort=effort)
        plan = resolve_fit(FreEformer(1, 8, 2), windows, None, config, 0)
        return plan.epochs * plan.steps_per_epoch

    assert steps(1_000, "quick") == 0
    assert (
        2 * steps(1_000, "standard") < steps(100_000, "standard") < steps(100_000, "thorough") / 5
    )


def test_the_starting_weights_forecast_with_no_training():
    time = np.arange(72)
    values = 100 + time + 20 * np.sin(time * np.pi / 6) + np.random.default_rng(0).normal(size=72)
    errors = []
    for pretrained in (True, False):
        network = FreEformer(1, 60, 12, periods=(12,), pretrained=pretrained).eval()
        forecast = network(torch.tensor(values[None, :60, None])).detach().flatten()
        errors.append(np.abs(forecast.numpy() - values[60:]).mean())
    assert errors[0] < 3 and errors[1] > 10


def test_a_fit_from_random_weights_learns_too():
    values = np.sin(np.arange(600) * np.pi / 5) + np.random.default_rng(0).normal(size=600) / 10
    _, summary = fit_arrays(values, output_chunk_length=10, pretrained=False, random_state=0)
    assert summary.held_out_error < 0.85 * summary.seasonal_naive_error


@pytest.fixture(scope="module")
def correlated():
    """Six AR(1) columns with a common shock, and a network fitted on their first 2,000 rows."""
    rng = np.random.default_rng(0)
    shocks = rng.normal(size=(6_000, 6)) + rng.normal(size=(6_000, 1))
    values = 50 + lfilter([1], [1, -0.85], shocks, axis=0)
    network, _ = fit_arrays(
        values[:2_000], input_chunk_length=48, output_chunk_length=8, random_state=0
    )
    return network, torch.tensor(values[2_000:]).unfold(0, 48 + 24, 12).mT


@pytest.mark.parametrize("n", [8, 24])
@pytest.mark.parametrize("axes", [(), (1,), (2,), (1, 2)], ids=["each", "columns", "steps", "all"])
def test_totals_over_steps_and_columns_are_covered(correlated, n, axes):
    network, windows = correlated
    torch.manual_seed(0)
    with torch.no_grad():
        paths = sample_paths(network, roll(network, Inputs(windows[:, :48]), n), None, 100)
    paths, truth = paths.numpy().sum(axes), windows[:, 48 : 48 + n].mT.numpy().sum(axes)
    low, high = np.quantile(paths, [0.1, 0.9], axis=-1)
    assert ((low <= truth) & (truth <= high)).mean() == pytest.approx(0.8, abs=0.08)


def test_the_mean_of_slow_movers_has_the_right_total():
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.05, 0.8, 60)
    panel = list(rng.poisson(rates[:, None], (60, 150)))
    network, _ = fit_arrays(panel, output_chunk_length=7, point="mean", random_state=0)
    forecast = network(torch.tensor(np.array(panel))[:, -network.lookback :, None].double())
    assert forecast.mean().item() == pytest.approx(rates.mean(), rel=0.1)


def test_the_fit_needs_neither_darts_nor_lightning():
    code = (
        "import sys, numpy; from freeformer_forecast.training import fit_arrays;"
        "fit_arrays(numpy.arange(40.0));"
        "assert not {'darts', 'sktime', 'pytorch_lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
