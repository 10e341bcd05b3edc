import copy
import pickle

import pytest
import torch
from helpers import relative_error, snapshot
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils import _pytree as pytree

from nuq_observers import bfp


def test_the_worked_example():
    layer, x = bfp.BFPLinear(2, 1, mant_bits=3), torch.tensor([[1.3, 0.4]], requires_grad=True)
    layer.load_state_dict({"weight": torch.tensor([[0.3, -0.7]]), "bias": torch.tensor([0.01])})
    (y := layer(x)).backward(torch.tensor([[0.3]]))
    assert y.item() == pytest.approx(-0.0525) and layer.bias.grad.item() == pytest.approx(0.3)
    assert x.grad.tolist() == [[0.078125, -0.234375]]
    assert layer.weight.grad.tolist() == [[0.390625, 0.15625]]


LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (3, 4, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular"), (4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, 2, groups=2, bias=False), (3, 4, 7, 7)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1), (3, 4, 3, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_products_take_rounded_operands(name):
    def rounded(tensor):
        return bfp.quantize(tensor.detach(), 4, tile=2)

    plain, x = LAYERS[name][0](), torch.randn(LAYERS[name][1], requires_grad=True)
    layer = pickle.loads(pickle.dumps(bfp.apply(plain, 4, tile=2)))
    plain.weight.data, rounded_x = rounded(plain.weight), rounded(x).requires_grad_()
    actual, expected = layer(x).relu_(), plain(rounded_x)
    torch.testing.assert_close(actual, expected.relu())
    actual.backward(incoming := torch.randn_like(actual))
    expected.backward(rounded(incoming * (actual > 0)))
    torch.testing.assert_close((x.grad, layer.weight.grad), (rounded_x.grad, plain.weight.grad))


def tensors(output):
    return [t for t in pytree.tree_leaves(output) if t is not None and t.is_floating_point()]


def assert_like_torch(plain, *arguments):
    """With 23 bits, outputs and gradients are torch's. With 3 they are not."""
    results = []
    for layer in (plain, bfp.apply(plain, 23), bfp.apply(plain, 3)):
        outputs = tensors(layer(*arguments))
        loss = sum(t.sin().sum() for t in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, list(layer.parameters()))])
    torch.testing.assert_close(results[1], results[0], atol=2e-5, rtol=1e-4)
    assert 1e-4 < relative_error(results[2][0], results[0][0]) < 0.3


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True, "proj_size": 3}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu", "batch_first": True}),
    ],
)
def test_recurrent_layers(cls, options):
    plain, x = cls(6, 5, **options), torch.randn(4, 4, 6)
    state = pytree.tree_map(torch.randn_like, plain(x)[1])
    packed = pack_padded_sequence(x, [2, 4, 1, 4], enforce_sorted=False)
    one = pytree.tree_map(lambda part: part[:, 0], state)
    for arguments in ((x,), (x[:, :4], state), (packed, state), (x[0], one)):
        assert_like_torch(plain, *arguments)
    with pytest.raises(ValueError, match="hx must have"):
        bfp.apply(plain, 7)(x, pytree.tree_map(lambda part: part[:, :1], state))


@pytest.mark.parametrize("cls", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cls):
    plain, x = cls(6, 5), torch.randn(4, 6)
    assert_like_torch(plain, x, pytree.tree_map(torch.randn_like, plain(x)))
    assert_like_torch(plain, x[0])


def test_each_step_is_rounded_by_itself():
    plain, x, hidden = nn.RNN(3, 4, bias=False), torch.randn(5, 2, 3), torch.zeros(2, 4)
    x[-1] *= 1000
    inputs, weights = (
        [bfp.quantize(step, 3) for step in x],
        [bfp.quantize(w, 3) for w in plain.parameters()],
    )
    for step in inputs[:-1]:
        hidden = (step @ weights[0].T + bfp.quantize(hidden, 3) @ weights[1].T).tanh()
    torch.testing.assert_close(bfp.apply(plain, 3)(x)[0][-2], hidden)


@pytest.mark.parametrize(
    "options", [{"batch_first": True}, {"kdim": 6, "vdim": 6, "bias": False, "add_bias_kv": True}]
)
@pytest.mark.parametrize("shape", [(3, 3), (3,)])
def test_attention_is_torchs_on_rounded_operands(options, shape):
    plain = nn.MultiheadAttention(8, 2, **options)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.5)
    rounded, weight = copy.deepcopy(bfp.apply(plain, 3)), bfp.quantize(plain.out_proj.weight, 3)
    inputs = [torch.randn(*shape, width) for width in (8, plain.kdim, plain.vdim)]
    masks = {"attn_mask": torch.ones(3, 3).triu(1).bool(), "average_attn_weights": False}
    for name, parameter in plain.named_parameters():
        if name.endswith("proj_weight"):
            parameter.data = bfp.quantize(parameter.data, 3)
    plain.out_proj.weight.data, bias, plain.out_proj.bias = torch.eye(8), plain.out_proj.bias, None
    mixed, scores = plain(*(bfp.quantize(x, 3) for x in inputs), **masks)
    expected = nn.functional.linear(bfp.quantize(mixed, 3), weight, bias)
    torch.testing.assert_close(rounded(*inputs, **masks), (expected, scores))


def test_apply_keeps_the_model_and_says_what_stays_float():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    model.unknown = nn.Bilinear(2, 2, 2)
    before, x = snapshot(model), torch.randn(2, 5, 8)
    with pytest.warns(UserWarning, match="stay float: 'unknown', because"):
        result = bfp.apply(model, 2, skip=["linear2"])
    assert snapshot(model) == before and snapshot(result)[2] == before[2]
    assert (type(result.linear1), type(result.linear2)) == (bfp.BFPLinear, nn.Linear)
    expected = result(x)
    with torch.no_grad():  # Where torch has a fused path.
        torch.testing.assert_close(result(x), expected)
        assert relative_error(expected, model(x)) > 1e-4
    for options, reason in (({"mant_bits": 0}, "mant_bits"), ({"skip": ["*"]}, "no layer")):
        with pytest.raises(ValueError, match=reason):
            bfp.apply(model, **{"mant_bits": 7} | options, inplace=True)
    assert snapshot(model) == before


def test_a_parametrization_can_be_removed_afterwards():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), torch.randn(2, 4)
    expected = (layer := bfp.apply(layer, 3))(x)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is bfp.BFPLinear and layer(x).equal(expected)


def test_stochastic_layers_round_to_nearest_in_eval():
    layer, x = bfp.BFPConv2d(2, 3, 3, mant_bits=3, rounding="stochastic"), torch.randn(2, 2, 5, 5)
    assert not layer(x).equal(layer(x))
    assert layer.eval()(x).equal(bfp.apply(layer, 3)(x))


def test_autocast_and_compile():
    layer, x = bfp.BFPLinear(8, 4, mant_bits=4), torch.randn(3, 8)
    with torch.autocast("cpu"):
        assert layer(x).dtype is torch.bfloat16
    twin = copy.deepcopy(layer)
    for module in (layer, torch.compile(twin, backend="aot_eager", fullgraph=True)):
        module(x).square().sum().backward()
    assert twin.weight.grad.equal(layer.weight.grad)
