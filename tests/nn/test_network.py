import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from literal import literal_forward
from torch.utils._python_dispatch import TorchDispatchMode

from freeformer_forecast import PAPER
from freeformer_forecast.nn import EnhancedAttention, FreEformer
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.nn.dropout import Dropout
from freeformer_forecast.nn.normalisation import fill_gaps


@pytest.mark.parametrize(("n_variates", "lookback"), [(5, 7), (5, 12), (5, 31), (65, 12)])
@pytest.mark.parametrize("d_model", [4, 48])
@pytest.mark.parametrize("fold_from_tokens", [0, None])
@pytest.mark.parametrize("form", [{}, {"branches": "shared", "attention": "softmax"}])
def test_every_shortcut_gives_the_literal_outputs_and_gradients(
    n_variates, lookback, d_model, fold_from_tokens, form
):
    torch.manual_seed(0)
    sizes = {"d_model": d_model, "n_layers": 2, "embed_size": 3, "dropout": 0}
    network = FreEformer(n_variates, lookback, 4, additions=False, **sizes, **form).double()
    network.mixer.fold_from_tokens = fold_from_tokens
    with torch.no_grad():
        network.norm.gain.uniform_(0.5, 2)
        network.norm.shift.normal_()
    window = (3 + torch.randn(6, lookback, n_variates, dtype=torch.float64)).requires_grad_()
    fast, literal = network(window), literal_forward(network, window)
    torch.testing.assert_close(fast, literal, atol=1e-5, rtol=1e-5)
    inputs, direction = [window, *network.parameters()], torch.randn_like(fast)
    gradients = (torch.autograd.grad(output, inputs, direction) for output in (fast, literal))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_paper_settings_give_the_published_parameter_count():
    sizes = {
        name: PAPER[name]
        for name in PAPER.keys() - {"calendar", "recipe", "n_epochs", "batch_size"}
    }
    network = FreEformer(7, 96, 96, **sizes)
    width, spectrum = 512, 16 * 49
    block = 6 * (width * width + width) + 4 * width + 7 * 7
    branch = 2 * spectrum * width + width + spectrum + 2 * block + 2 * width
    head = 16 * 96 * width + width + width * 96 + 96
    assert sum(weight.numel() for weight in network.parameters()) == 2 * branch + head + 16 + 2 * 7


def test_attention_makes_no_tensor_of_batch_by_heads_by_tokens_squared():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            for value in result if isinstance(result, tuple) else [result]:
                if isinstance(value, torch.Tensor):
                    self.largest = max(self.largest, value.untyped_storage().nbytes() // 4)
            return result

    layer = EnhancedAttention(300, 8, 2)
    with Sizes() as sizes:
        layer(torch.randn(4, 300, 8)).sum().backward()
    assert sizes.largest == 300 * 300


@given(
    variates=st.integers(1, 5),
    lookback=st.integers(2, 20),
    horizon=st.integers(1, 25),
    exponent=st.integers(-9, 9),
    shift=st.floats(-1e6, 1e6),
    branches=st.sampled_from(["separate", "shared", "joint"]),
)
def test_scaling_a_column_scales_its_forecast(
    variates, lookback, horizon, exponent, shift, branches
):
    torch.manual_seed(0)
    network = FreEformer(variates, lookback, horizon, d_model=8, branches=branches).eval()
    window = torch.randn(3, lookback, variates, dtype=torch.float64)
    factor = 10.0 ** torch.linspace(0, exponent, variates, dtype=torch.float64)
    forecast = network(window)
    assert forecast.shape == (3, horizon, variates)
    moved = network(factor * (window + shift)) / factor - shift
    torch.testing.assert_close(moved, forecast, atol=1e-4, rtol=0)


@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_gaps_are_bridged_as_numpy_interpolates(pattern):
    observed = torch.tensor(pattern)
    values = torch.randn(len(pattern), generator=torch.Generator().manual_seed(0))
    steps = np.arange(len(pattern))
    expected = np.interp(steps, steps[pattern], values[observed]) if any(pattern) else 0 * steps
    np.testing.assert_allclose(
        fill_gaps(values.where(observed, torch.nan), observed), expected, atol=1e-6
    )


def test_a_gap_in_one_window_leaves_the_others_as_they_were():
    network = FreEformer(3, 16, 4).eval()
    windows = torch.randn(4, 16, 3)
    with_gaps = windows.clone()
    with_gaps[0, :, 1] = with_gaps[0, 5, 0] = torch.nan
    forecast = network(with_gaps)
    assert forecast.isfinite().all()
    torch.testing.assert_close(forecast[1:], network(windows)[1:])


def test_dropout_keeps_the_stated_share_and_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.2)(torch.ones(200_001))
    assert dropped.unique().tolist() == [0, 1.25]
    assert float((dropped == 0).float().mean()) == pytest.approx(0.2, abs=0.004)


def test_a_window_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"\(batch, 16, 3\), got \(2, 3, 16\)"):
        FreEformer(3, 16)(torch.randn(2, 3, 16))


def test_importing_the_network_loads_neither_framework():
    code = "import sys, freeformer_forecast.nn; print({'darts', 'sktime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("n_variates", "share"), [(48, 0), (49, 0.5)])
def test_in_wide_data_half_the_training_tokens_get_no_attention(n_variates, share):
    torch.manual_seed(0)
    block = FreEformer(n_variates, 8).mixer.encoders[0].blocks[0]
    tokens, qkv = torch.randn(40, n_variates, 32), torch.randn(40, n_variates, 96)
    attended = torch.randn_like(tokens, requires_grad=True)
    block.attention.attend = lambda *_: attended
    block(tokens, qkv)[..., 0].sum().backward()
    assert float((attended.grad == 0).all(-1).float().mean()) == pytest.approx(share, abs=0.05)


def test_weights_saved_without_a_gate_load_with_it_shut():
    network = FreEformer(2, 24, cycles=Cycles("days", 1.0, (1 / 7,))).eval()
    inputs = {"past_target": torch.randn(3, 24, 2), "position": torch.arange(3.0)}
    with torch.no_grad():
        shut = network(**inputs)
        network.gate.weight.normal_()
        assert not torch.allclose(network(**inputs), shut)
        weights = network.state_dict()
        del weights["gate.weight"]
        network.load_state_dict(weights)
        assert torch.equal(network(**inputs), shut)


@pytest.mark.parametrize("lost", ["future.gates.weight", "future.analogues.gate.weight"])
def test_a_lost_weight_that_no_format_explains_is_refused(lost):
    network = FreEformer(2, 24, n_future_covariates=1)
    weights = network.state_dict()
    del weights[lost]
    with pytest.raises(RuntimeError, match=lost):
        network.load_state_dict(weights)
