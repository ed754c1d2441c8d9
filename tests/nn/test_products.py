import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from literal import literal_forward
from torch.nn import functional as F

from freeformer_forecast.nn import FreEformer, products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
SIZES = st.integers(2, 9)
LAYOUTS = st.sampled_from(["packed", "transposed", "sliced"])


@pytest.fixture(autouse=True, scope="module")
def onednn_at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "ONEDNN_IS_FASTER", True)
        patch.setattr(products, "LEAST_MULTIPLICATIONS", 1)
        patch.setattr(products, "LEAST_WIDTH", 2)
        yield


def random(layout, *shape):
    if layout == "transposed":
        return torch.randn(*shape[:-2], shape[-1], shape[-2]).mT.requires_grad_()
    step = 2 if layout == "sliced" else 1
    return torch.randn(*shape[:-1], step * shape[-1])[..., ::step].requires_grad_()


@given(st.lists(SIZES, min_size=2, max_size=4), SIZES, LAYOUTS, LAYOUTS, st.booleans())
def test_onednn_gives_torchs_outputs_and_two_orders_of_gradients(shape, width, first, second, bias):
    torch.manual_seed(0)
    inputs = [random(first, *shape), random(second, width, shape[-1])]
    inputs += [random("sliced", width)] * bias

    def results(output):
        gradients = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
        return output, gradients, torch.autograd.grad(sum(g.sum() for g in gradients), inputs)

    ours = products.linear(*inputs)
    assert "Product" in ours.grad_fn.name()
    torch.testing.assert_close(results(ours), results(F.linear(*inputs)), atol=1e-3, rtol=1e-3)


def test_a_wide_network_gives_the_literal_outputs_and_gradients():
    torch.manual_seed(0)
    network = FreEformer(
        70, 12, 4, additions=False, n_layers=2, embed_size=3, dropout=0, bounds=None
    )
    window = torch.randn(3, 12, 70)
    outputs = network(window), literal_forward(network, window)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(y.square().mean(), [*network.parameters()]) for y in outputs)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_what_onednn_cannot_do_is_left_to_torch():
    layer, inputs = products.Linear(4, 3), torch.randn(5, 4)
    jacobian = torch.func.jacfwd(layer)(inputs)
    torch.testing.assert_close(jacobian[0, :, 0], layer.weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(inputs).dtype == torch.bfloat16
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert "Product" not in layer(inputs).grad_fn.name()
    assert layer.double()(inputs.double()).dtype == torch.float64
