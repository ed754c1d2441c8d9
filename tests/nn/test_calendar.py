import pytest
import torch
from synthetic import assert_same, ts, waves

from freeformer_forecast import FreEformerModel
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


@pytest.mark.parametrize("values", [torch.ones(1), torch.full((9,), torch.nan)])
def test_a_window_with_no_step_to_judge_keeps_its_cycles(values):
    assert strength(values) == 1


def test_a_sensor_that_sticks_for_the_first_time_is_forecast_without_its_cycles():
    frame = waves(700, period=24)
    trained = FreEformerModel(48, 24, random_state=0).fit(ts(frame[:600]), verbose=False)
    frame.iloc[600:, 0] = 10
    swings = trained.predict(24, ts(frame)).values().std(0)
    assert swings[0] < 0.2 * swings[1]


def test_a_flat_night_is_followed_by_a_day():
    frame = (waves(700, period=24, noise=0) - [10, 11, 12]).clip(lower=0)
    trained = FreEformerModel(6, 12, random_state=0).fit(ts(frame[:600]), verbose=False)
    assert not frame["a"][614:620].any()
    assert_same(trained.predict(12, ts(frame[:620]))["a"], ts(frame[["a"]][620:632]), 0.15)
