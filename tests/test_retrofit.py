import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from freeformer_forecast import enhance_attention
from freeformer_forecast.nn.attention import LearnedTerm

CAUSAL = torch.ones(6, 6, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def terms(network):
    return {name: term for name, term in network.named_modules() if isinstance(term, LearnedTerm)}


def check_against_original(network, *inputs, n_tokens):
    """With its learned terms at zero, the network is the original. Otherwise they all train."""
    original = copy.deepcopy(network.eval())
    assert enhance_attention(network, inputs) is network
    assert original.state_dict().keys() < network.state_dict().keys()
    with torch.no_grad():
        without_gradients = network(*inputs)
    output = network(*inputs)
    torch.testing.assert_close(without_gradients, output)
    assert not torch.allclose(output, original(*inputs), atol=1e-4)
    output.square().mul(torch.rand_like(output)).sum().backward()
    for term in terms(network).values():
        assert term.logits.shape == (n_tokens, n_tokens) and term.logits.grad.abs().sum() > 0
        nn.init.constant_(term.logits, -100)
    torch.testing.assert_close(network(*inputs), original(*inputs), atol=1e-4, rtol=1e-4)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, **{"batch_first": True} | options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options)


@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (3, 6, 8)), ({"batch_first": False}, (6, 3, 8)), ({"bias": False}, (6, 8))],
)
def test_torchs_encoder_keeps_its_weights_and_never_takes_its_fast_path(options, shape):
    check_against_original(encoder(**options), torch.randn(shape), n_tokens=6)


def test_the_weights_are_the_papers_with_both_masks():
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(3, 6, 8)
    padding = torch.arange(6) >= torch.tensor([[6], [4], [2]])
    masks = {"attn_mask": CAUSAL, "key_padding_mask": padding}
    _, softmax = layer(x, x, x, average_attn_weights=False, **masks)
    enhance_attention(layer, {"query": x, "key": x, "value": x})
    learned = F.softplus(layer.learned.logits) * ~(CAUSAL | padding[:, None, None])
    output, weights = layer(x, x, x, average_attn_weights=False, **masks)
    torch.testing.assert_close(weights, F.normalize(softmax + learned, p=1, dim=-1))
    torch.testing.assert_close(layer(x, x, x, need_weights=False, **masks)[0], output)


def assert_no_leak(forward, x, time_axis=1):
    changed = x.clone()
    changed.narrow(time_axis, 4, 2).normal_()
    with torch.no_grad():
        first, second = forward(x), forward(changed)
    torch.testing.assert_close(*(y.narrow(time_axis, 0, 4) for y in (first, second)))
    assert not torch.allclose(first, second)


@pytest.mark.parametrize(
    "masks",
    [
        {"mask": CAUSAL},
        {"mask": -1e9 * CAUSAL},
        {"mask": CAUSAL.expand(6, 6, 6)},
        {"mask": nn.Transformer.generate_square_subsequent_mask(6), "is_causal": True},
        {"src_key_padding_mask": (torch.arange(6) >= 4).expand(3, 6)},
    ],
)
def test_masked_tokens_do_not_leak_through_the_learned_term(masks):
    x = torch.randn(3, 6, 8)
    network = enhance_attention(encoder().eval(), x)
    assert_no_leak(lambda x: network(x, **masks), x)


def test_cross_attention_is_left_alone_and_a_filter_picks_layers():
    def enhanced(**options):
        network = nn.Transformer(8, 2, 2, 1, 16, batch_first=True)
        return list(
            terms(
                enhance_attention(network, (torch.randn(2, 6, 8), torch.randn(2, 6, 8)), **options)
            )
        )

    assert len(enhanced()) == 3
    assert enhanced(include="decoder.*") == ["decoder.layers.0.self_attn.learned"]
    assert enhanced(include=lambda name, _: ".1." in name) == ["encoder.layers.1.self_attn.learned"]


def test_modes_precision_and_pickling_survive():
    x = torch.randn(3, 6, 8, dtype=torch.float64)
    network = enhance_attention(encoder().double(), x)
    assert all(module.training for module in network.modules())
    torch.testing.assert_close(pickle.loads(pickle.dumps(network.eval()))(x), network(x))


def test_nothing_to_replace_and_a_new_token_count_are_errors():
    x = torch.randn(3, 6, 8)
    with pytest.raises(ValueError, match="no self-attention"):
        enhance_attention(nn.Linear(8, 8), x)
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn.*`include`"):
        enhance_attention(encoder(), x, include="decoder*")
    with pytest.raises(ValueError, match="built for 6 tokens and got 5"):
        enhance_attention(encoder(), x)(x[:, :5])


@pytest.mark.parametrize("kind", ["array", "frame", "tensor"])
def test_layers_over_the_variates_start_from_their_leaders_and_others_from_noise(kind):
    values = np.random.default_rng(0).normal(size=(600, 6))
    values[3:, 4] += 2 * values[:-3, 1]
    frame = pd.DataFrame(values, pd.date_range("2024", periods=600, freq="h"))
    data = {"array": values, "frame": frame, "tensor": torch.tensor(values)}[kind]
    network = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    enhance_attention(network, (torch.randn(2, 6, 8), torch.randn(2, 5, 8)), data=data)
    over_variates, other = (F.softplus(term.logits) for term in terms(network).values())
    links = over_variates * (1 - torch.eye(6)) > 0.01
    assert links.nonzero().tolist() == [[4, 1]] and over_variates[4, 1] > 3
    assert (other > 0.01).all()


def test_data_of_another_width_is_refused_before_anything_changes():
    network = encoder()
    with pytest.raises(ValueError, match=r"shape is \(50, 4\).*\[6\] tokens"):
        enhance_attention(network, torch.randn(3, 6, 8), data=np.ones((50, 4)))
    assert not terms(network)


def test_neuralforecasts_itransformer():
    from neuralforecast.models import iTransformer

    network = iTransformer(4, 16, n_series=5, hidden_size=8, n_heads=2, d_ff=8)
    check_against_original(network, {"insample_y": torch.randn(3, 16, 5)}, n_tokens=5)


@pytest.mark.parametrize("res_attention", [True, False])
def test_neuralforecasts_patchtst(res_attention):
    from neuralforecast.models import PatchTST

    network = PatchTST(
        4, 32, patch_len=8, stride=8, hidden_size=8, n_heads=2, res_attention=res_attention
    )
    check_against_original(network, {"insample_y": torch.randn(3, 32, 1)}, n_tokens=5)


@pytest.mark.parametrize("output_attention", [True, False])
def test_a_causal_full_attention_stays_causal(output_attention):
    from neuralforecast.common._modules import AttentionLayer, FullAttention

    layer, x = (
        AttentionLayer(FullAttention(output_attention=output_attention), 8, 2).eval(),
        torch.randn(3, 6, 8),
    )
    with pytest.raises(ValueError, match="no self-attention"):
        enhance_attention(layer, (x, x + 1, x + 1, None))
    enhance_attention(layer, (x, x, x, None))
    assert_no_leak(lambda x: layer(x, x, x, None)[0], x)


def test_patchtsts_mask_also_holds_through_the_carried_scores():
    from neuralforecast.models.patchtst import _MultiheadAttention

    x = torch.randn(3, 6, 8)
    layer = enhance_attention(_MultiheadAttention(8, 2, res_attention=True).eval(), x)

    def two_layers(x):
        first, _, scores = layer(x, attn_mask=CAUSAL[None])
        return layer(first, prev=scores)[0]

    assert_no_leak(two_layers, x)


def test_leddams_cross_channel_block():
    leddam = pytest.importorskip(
        "basicts.models.Leddam", reason="basicts needs an environment of its own"
    )
    config = leddam.LeddamConfig(
        input_len=16, output_len=4, num_features=5, hidden_size=16, period=4
    )
    network = leddam.Leddam(config)
    nn.init.normal_(network.linear_res.weight)
    check_against_original(network, torch.randn(3, 16, 5), n_tokens=5)
    assert all(name.startswith("channel_encoder") for name in terms(network))
