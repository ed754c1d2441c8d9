import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.analogues import (
    KEY_WIDTH,
    LARGEST_LOAN,
    MAX_FUTURE_STEPS,
    MAX_PAST_STEPS,
    Analogues,
)
from freeformer_forecast.nn.gates import GATE_GAIN


def opened(lookback):
    torch.manual_seed(0)
    analogues = Analogues(4, lookback, 1).requires_grad_(False)
    analogues.gate.bias.fill_(1 / GATE_GAIN)
    return analogues


@pytest.mark.parametrize(("residual", "borrowed"), [(0.1, 0.1), (1e6, LARGEST_LOAN)])
def test_a_step_borrows_a_bounded_residual_from_its_twin(residual, borrowed):
    past, residuals = 30 * torch.eye(4)[None], torch.tensor([[[0, 0, residual, 0]]])
    result = opened(4)(past, past[:, [2, 0]], residuals, torch.zeros(1, 1, 1))
    assert result.flatten().tolist() == pytest.approx([borrowed, 0], abs=1e-3)


@given(lookback=st.sampled_from([1, 5, MAX_PAST_STEPS + 9]), horizon=st.integers(1, 120))
def test_it_is_a_gaussian_kernel_over_the_nearest_steps(lookback, horizon):
    analogues = opened(lookback)
    past, future = torch.randn(2, lookback, 4), torch.randn(2, horizon, 4)
    residual = torch.randn(2, 3, lookback)
    distances = torch.cdist(analogues.keys(future), analogues.keys(past[:, -MAX_PAST_STEPS:]))
    weights = (-distances.square() / 2 / KEY_WIDTH**0.5).softmax(-1)
    expected = LARGEST_LOAN * (residual[..., -MAX_PAST_STEPS:] / LARGEST_LOAN).tanh() @ weights.mT
    expected[..., MAX_FUTURE_STEPS:] = 0
    result = analogues(past, future, residual, torch.zeros(2, 3, 1))
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


def test_no_step_sees_a_later_covariate():
    torch.manual_seed(0)
    network = FreEformer(2, 12, 6, n_future_covariates=1).eval().requires_grad_(False)
    for weight in network.future.parameters():
        weight.normal_(std=0.3)
    window, known = torch.randn(3, 12, 2), torch.randn(3, 18, 1)
    changed = torch.cat([known[:, :16], known[:, 16:] + 1], 1)
    before, after = (network(window, future_covariates=x) for x in (known, changed))
    assert torch.equal(before[:, :4], after[:, :4]) and (before[:, 4:] != after[:, 4:]).all()
