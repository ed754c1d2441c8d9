"""The frozen network computes what release 0.7.0 did, and refuses damaged weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from legacy.networks import FILES, FORMS, build, inputs, read, seeded, summary

from freeformer_forecast import legacy

EXPECTED = json.loads((Path(__file__).parent / "expected.json").read_text())


def assert_as_released(network, form, name):
    found, expected = summary(network, form), EXPECTED[name]
    np.testing.assert_allclose(found["forecast"], expected["forecast"], 1e-4, 1e-4)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    # Format 1 has no analogues' keys, and 0.7.0 drew them at random.
    if not (name.startswith("format_1") and network.future):
        assert found["slope"] == pytest.approx(expected["slope"], rel=2e-3, abs=1e-3)


@pytest.mark.parametrize("name", FORMS)
def test_seeded_weights_give_the_released_forecast_loss_and_gradient(name):
    assert_as_released(seeded(legacy, FORMS[name]), FORMS[name], name)


@pytest.mark.parametrize("file", FILES)
def test_saved_weights_give_the_released_forecast_loss_and_gradient(file):
    form, state, version = read(file)
    network = build(legacy, form)
    legacy.load_weights(network, state, version)
    assert_as_released(network, form, file)


@pytest.mark.parametrize("file", FILES)
def test_a_file_that_lacks_any_weight_is_refused(file):
    form, state, version = read(file)
    network = build(legacy, form)
    for name in state:
        with pytest.raises(ValueError, match=f"lacks `{name.replace('output.', 'readout.')}`"):
            legacy.load_weights(network, {k: w for k, w in state.items() if k != name}, version)


@pytest.mark.parametrize(
    ("change", "version", "message"),
    [
        ({"spare": torch.zeros(1)}, 7, "unknown `spare`"),
        ({"head.bias": torch.zeros(1)}, 7, "`head.bias` of shape"),
        ({}, 8, "formats 1 to 7"),
    ],
)
def test_weights_that_do_not_fit_are_refused_and_change_nothing(change, version, message):
    form, state, _ = read("format_7/gated.pt.ckpt")
    network = build(legacy, form)
    with pytest.raises(ValueError, match=message):
        legacy.load_weights(network, state | change, version)
    assert not network.mixer.analysis.any()


@pytest.mark.parametrize("file", ["format_1/darts.pt.ckpt", "format_4/gated.pt.ckpt"])
def test_a_saved_network_trains_on_in_every_weight(file):
    form, state, version = read(file)
    network = build(legacy, form)
    legacy.load_weights(network, state, version)
    before = {name: weight.clone() for name, weight in network.named_parameters()}
    optimiser = torch.optim.Adam(network.parameters(), 1e-3)
    torch.manual_seed(0)

    def loss():
        parameters = network.parameters_of(*inputs(form))
        return network.readout.loss(parameters, torch.tensor(7.0), torch.tensor(1.0)).mean()

    first = loss().item()
    network.train()
    for _ in range(20):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
    network.eval()
    assert loss() < first
    still = {name for name, weight in network.named_parameters() if weight.equal(before[name])}
    # The static covariate was constant in training, so its score is always zero.
    assert still <= {"static.embed.weight"}


def test_rolled_quantiles_carry_on_the_growth_of_their_squared_width():
    chunk = torch.tensor([[-1.0, 0, 1], [-2, 0, 2]]).view(1, 2, 1, 3)
    joined = legacy.outputs.Quantiles([0.1, 0.5, 0.9]).join([chunk + 9] * 3)
    reach = torch.tensor([1.0, 4, 4, 7, 7, 10]).sqrt()
    torch.testing.assert_close(joined[0, :, 0], 9 + reach[:, None] * torch.tensor([-1, 0, 1]))
