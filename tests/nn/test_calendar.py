import pytest
import torch

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.calendar import Cycles

STEPS = torch.arange(96.0)
WAVE = torch.sin(2 * torch.pi * STEPS / 24)


def strength(values):
    """The cycles' factor, in the data's own units."""
    network = FreEformer(1, len(values), 1, cycles=Cycles("days", 1 / 24, (1 / 24,)))
    window, frame = network.norm(values[None, :, None], torch.tensor([[[0.0, 1]]]))
    return (network.calendar.strength(window, frame.observed) * frame.scale).item()


def test_a_jump_inflates_the_cycles_far_less_than_the_deviation():
    jumped = WAVE + 10 * (STEPS > 40)
    assert strength(jumped) / strength(WAVE) < 0.5 * jumped.std() / WAVE.std()


def test_gaps_do_not_count_as_steps():
    gapped = (WAVE + 5).masked_fill(STEPS % 5 == 0, torch.nan)
    assert strength(gapped) == pytest.approx(strength(WAVE), rel=0.03)


@pytest.mark.parametrize("values", [torch.ones(9), torch.ones(1), torch.full((9,), torch.nan)])
def test_a_window_with_no_step_keeps_its_cycles(values):
    assert strength(values) == 1
