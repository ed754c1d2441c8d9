import json
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from literal import literal_forward
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from freeformer_forecast import PAPER
from freeformer_forecast.nn import EnhancedAttention, FreEformer
from freeformer_forecast.nn.attention import Links, Tokens
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.nn.dropout import Dropout
from freeformer_forecast.nn.gaps import fill_gaps
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.outputs import Quantiles
from freeformer_forecast.nn.rolling import roll

WEEKLY = {"periods": (7,), "cycles": Cycles("days", 1.0, (1 / 7,))}


def disturbed(n_variates, lookback=28, horizon=5, **options):
    """A network in which every part has an effect, as few have at the start."""
    torch.manual_seed(0)
    network = FreEformer(n_variates, lookback, horizon, **options).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.03)
    table = network.columns
    table["profiles"].normal_()
    if network.is_linked:
        table["leaders"].random_(1, n_variates + 1)
        table["lags"].random_(1, network.leaders.max_lag + 1)
        for name in ("leader_gains", "responses", "link_logits", "embedding"):
            table[name].normal_(std=0.3)
    return network


@pytest.mark.parametrize(("n_variates", "lookback"), [(5, 7), (5, 12), (5, 31), (65, 12)])
@pytest.mark.parametrize("d_model", [4, 48])
@pytest.mark.parametrize("fold_from_tokens", [0, None])
@pytest.mark.parametrize("form", [{}, {"branches": "shared", "attention": "softmax"}])
def test_every_shortcut_gives_the_literal_outputs_and_gradients(
    n_variates, lookback, d_model, fold_from_tokens, form
):
    torch.manual_seed(0)
    sizes = {"d_model": d_model, "n_layers": 2, "embed_size": 3, "dropout": 0, "bounds": None}
    network = FreEformer(n_variates, lookback, 4, additions=False, **sizes, **form).double()
    network.mixer.fold_from_tokens = fold_from_tokens
    with torch.no_grad():
        network.columns["gain"].uniform_(0.5, 2)
        network.columns["shift"].normal_()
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
    # RevIN's gain and shift have one more row, for a column that the network has not met.
    revin = 2 * (7 + 1)
    assert sum(weight.numel() for weight in network.parameters()) == 2 * branch + head + 16 + revin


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
    additions=st.booleans(),
)
def test_scaling_a_column_scales_its_forecast(
    variates, lookback, horizon, exponent, shift, branches, additions
):
    form = {"branches": branches, "additions": additions, "bounds": None}
    network = disturbed(variates, lookback, horizon, **form)
    if network.is_linked:
        # A leader's gain is in the columns' own units, so a fit would scale it too.
        network.columns["leader_gains"].zero_()
    window = torch.randn(3, lookback, variates, dtype=torch.float64)
    factor = 10.0 ** torch.linspace(0, exponent, variates, dtype=torch.float64)
    forecast = network(window)
    assert forecast.shape == (3, horizon, variates)
    moved = network(factor * (window + shift)) / factor - shift
    torch.testing.assert_close(moved, forecast, atol=1e-4, rtol=0)


@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_a_gap_takes_the_value_before_it_and_a_leading_one_the_first_value(pattern):
    observed = torch.tensor(pattern)
    values = torch.randn(len(pattern), generator=torch.Generator().manual_seed(0))
    expected = pd.Series(values.numpy()).where(pattern).ffill().bfill().fillna(0)
    np.testing.assert_allclose(
        fill_gaps(values.where(observed, torch.nan), observed), expected, atol=1e-6
    )


@pytest.mark.parametrize("additions", [True, False])
def test_a_gap_in_one_window_leaves_the_others_as_they_were(additions):
    network = disturbed(3, 16, 4, additions=additions)
    network.columns["usual_level"][:] = torch.tensor([7.0, 1.0])
    windows = torch.randn(4, 16, 3)
    with_gaps = windows.clone()
    with_gaps[0, :, 1] = with_gaps[0, 5, 0] = torch.nan
    forecast = network(with_gaps)
    assert forecast.isfinite().all()
    torch.testing.assert_close(forecast[1:], network(windows)[1:])
    assert float(forecast[0, :, 1].mean()) == pytest.approx(7, abs=3)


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


@given(n_tokens=st.integers(1, 9), n_links=st.integers(1, 5), batch=st.sampled_from([1, 3]))
def test_sparse_links_give_the_dense_formulas_outputs_and_gradients(n_tokens, n_links, batch):
    torch.manual_seed(0)
    layer, qkv = EnhancedAttention(n_tokens, 8, 2, "softmax"), torch.randn(3, n_tokens, 24)
    shape = batch, n_tokens, n_links
    links = Links(torch.randint(n_tokens, shape), torch.rand(shape, requires_grad=True))
    dense = (F.one_hot(links.positions, n_tokens) * links.weights[..., None]).sum(-2)
    torch.testing.assert_close(links.matrix(), dense)
    q, k, v = (x.unflatten(-1, (2, 4)).transpose(1, 2) for x in qkv.requires_grad_().chunk(3, -1))
    weights = F.normalize((q @ k.mT / 2).softmax(-1) + dense[:, None], p=1, dim=-1)
    outputs = (
        layer.attend(qkv, Tokens(links=links)),
        layer.out((weights @ v).transpose(1, 2).flatten(2)),
    )
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(y.sin().sum(), [qkv, links.weights]) for y in outputs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("additions", [True, False])
def test_columns_in_any_order_get_the_same_forecasts(additions):
    network = disturbed(5, additions=additions, **WEEKLY)
    window, position = torch.randn(2, 28, 5), torch.tensor([30.0, 33.0])
    orders = torch.tensor([[3, 0, 4, 2, 1], [1, 4, 3, 0, 2]])
    index = orders[:, None]
    shuffled = network(window.take_along_dim(index, -1), position=position, variates=orders)
    expected = network(window, position=position).take_along_dim(index, -1)
    torch.testing.assert_close(shuffled, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("additions", [True, False])
def test_a_subset_of_the_columns_equals_masking_the_others(additions, monkeypatch):
    network = disturbed(6, additions=additions, n_layers=2, **WEEKLY)
    window, position = torch.randn(2, 28, 6), torch.tensor([30.0, 33.0])
    chosen = torch.tensor([4, 0, 3])
    subset = network(window[..., chosen], position=position, variates=chosen[None])
    assert not torch.allclose(subset, network(window, position=position)[..., chosen], atol=1e-3)

    is_kept = torch.isin(torch.arange(6), chosen)
    attend = partial(F.scaled_dot_product_attention, attn_mask=is_kept[None])
    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    if additions:
        network.columns["leaders"].mul_(is_kept[network.columns["leaders"] - 1])
    for name, weight in network.named_parameters():
        if name.endswith("learned.logits"):
            weight.masked_fill_(~is_kept, -torch.inf)
    masked = network(window, position=position)[..., chosen]
    torch.testing.assert_close(subset, masked, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": (-0.5, None), "point": "mean", "output_chunk_shift": 2, **WEEKLY},
        {"additions": False, "basis": np.tril(np.ones((28, 28))), "learn_gaps": True},
        {"n_past_covariates": 2, "n_future_covariates": 3, "n_static_covariates": 1},
    ],
)
def test_a_blueprint_and_the_weights_are_the_whole_network(options):
    output = Quantiles([0.2, 0.5])
    network = disturbed(3, output=output, **options)
    blueprint = json.loads(json.dumps(network.blueprint()))
    rebuilt = FreEformer.from_blueprint(blueprint, output).eval()
    rebuilt.load_state_dict(network.state_dict())
    covariates = (
        torch.randn(2, rows, count) if count else None
        for rows, count in zip((28, 33, 1), network.n_covariates, strict=True)
    )
    inputs = torch.randn(2, 28, 3), *covariates, torch.tensor([30.0, 33.0])
    torch.testing.assert_close(rebuilt(*inputs), network(*inputs))
    assert rebuilt.blueprint() == network.blueprint()


def test_more_variates_keep_the_old_ones_and_start_as_an_unknown_column_does():
    network = disturbed(3, **WEEKLY)
    grown = network.with_more_variates(2)
    window, position = torch.randn(2, 28, 5), torch.tensor([30.0, 33.0])
    unknown = network(window, position=position, variates=torch.tensor([[0, 1, 2, -1, -1]]))
    torch.testing.assert_close(grown(window, position=position), unknown)
    assert network.n_variates == 3 and not grown.training


def test_a_dense_learned_term_keeps_its_block_among_more_variates():
    network = disturbed(3, additions=False)
    window = torch.randn(2, 28, 3)
    old_columns = network.with_more_variates(2)(window, variates=torch.arange(3)[None])
    torch.testing.assert_close(old_columns, network(window))


@given(n=st.integers(1, 17), seed=st.integers(0, 99))
def test_rolling_further_changes_no_earlier_step_and_keeps_the_quantiles_in_order(n, seed):
    network = disturbed(2, **WEEKLY)
    window = torch.rand(3, 28, 2, generator=torch.Generator().manual_seed(seed))
    inputs = Inputs(window, position=torch.tensor([30.0, 31.0, 32.0]))
    short, long = (roll(network, inputs, one).quantiles((0.01, 0.3, 0.5, 0.9)) for one in (n, 18))
    torch.testing.assert_close(short, long[:, :, :n])
    assert (long.diff(dim=-1) >= 0).all() and (long >= 0).all()


def test_the_leading_past_covariates_alone_give_the_forecast_of_all():
    network = disturbed(3, n_past_covariates=6, **WEEKLY)
    network.columns["leaders"][:] = torch.tensor([2, 5, 0, 8])
    network.leaders.is_leading[[0, 2, 3, 5]] = False
    network.leaders.covariate_filters.normal_(std=0.3)
    network.past.mean.normal_()
    window, past = torch.randn(4, 28, 3), torch.randn(4, 28, 6)

    def given(columns):
        return network(window, past[..., columns], past_columns=torch.tensor([columns]))

    torch.testing.assert_close(given([4, 0, 1]), network(window, past))
    assert not torch.allclose(given([0, 1]), network(window, past), atol=1e-3)


@pytest.mark.parametrize("n", [5, 12])
def test_a_median_is_forecast_without_working_out_the_spread(n):
    network, calls = disturbed(3, **WEEKLY), []
    network.calibration.register_forward_hook(lambda *_: calls.append(1))
    forecast = roll(network, Inputs(torch.randn(4, 28, 3)), n)
    forecast.point()
    assert not calls
    forecast.quantiles((0.1, 0.9)), forecast.mean()
    assert len(calls) == 1
