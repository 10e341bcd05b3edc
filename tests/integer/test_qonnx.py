"""QONNX against the integer model. `make test-fpga` runs the graphs in FINN and hls4ml."""

import json

import chips
import graphs
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from torch import nn
from torch.nn import functional as F

import nuq_observers as nuq
from nuq_observers import integer

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
NO_SOFTMAX = tuple(kind for kind in graphs.KINDS if kind != "softmax")


def in_qonnx(path, codes):
    model = ModelWrapper(str(path))
    inputs = {
        info.name: x.float().numpy() for info, x in zip(model.graph.input, codes, strict=True)
    }
    tensors = execute_onnx(model, inputs, return_full_exec_context=True)
    for note in model.graph.quantization_annotation:
        kind, x = DataType[note.quant_parameter_tensor_names[0].value], tensors[note.tensor_name]
        assert kind.min() <= x.min() <= x.max() <= kind.max(), note.tensor_name
    return [torch.tensor(tensors[info.name]) for info in model.graph.output]


def in_fixed_point(path, codes):
    """Only the operators that hls4ml takes. float64 stands in for its wide products."""

    def quant(x, step, zero, bits, signed, **_):
        low = -signed * 2 ** (bits - 1)
        return (x / step).floor().clamp(low, low + 2**bits - 1) * step

    def conv(x, weight, bias, pads, strides, group, **_):
        x = F.pad(x.movedim(3, 1), (*pads[1::2], *pads[::2]))
        return F.conv2d(x, weight.movedim(3, 1), bias, strides, groups=group).movedim(1, 3)

    def pool(x, kernel_shape, strides, **_):
        return F.max_pool2d(x.movedim(3, 1), kernel_shape, strides).movedim(1, 3)

    run = {"Quant": quant, "Conv": conv, "MaxPool": pool, "Add": torch.add, "Mul": torch.mul}
    run["MatMul"], run["Concat"] = torch.mm, lambda x, y, axis: torch.cat([x, y], axis)
    run["Reshape"] = lambda x, shape: x.reshape(shape.long().tolist())
    run["Transpose"] = lambda x, perm: x.permute(perm)
    graph = onnx.load(path).graph
    tensors = {t.name: torch.tensor(numpy_helper.to_array(t)).double() for t in graph.initializer}
    tensors |= {info.name: x.double() for info, x in zip(graph.input, codes, strict=True)}
    for node in graph.node:
        options = {option.name: helper.get_attribute_value(option) for option in node.attribute}
        tensors[node.output[0]] = run[node.op_type](*map(tensors.get, node.input), **options)
    for info in graph.value_info:
        assert tensors[info.name].shape == tuple(
            d.dim_value for d in info.type.tensor_type.shape.dim
        )
    return [tensors[info.name] for info in graph.output]


def assert_same_codes(model, codes, folder, target):
    model.export_qonnx(path := folder / "model.onnx", batch_size=len(codes[0]), target=target)
    onnx.checker.check_model(path)
    results, expected = (
        {"finn": in_qonnx, "hls4ml": in_fixed_point}[target](path, codes),
        model.run(*codes),
    )
    for result, own in zip(results, [expected] if len(results) == 1 else expected, strict=True):
        assert result.equal(own.to(result))


@pytest.mark.parametrize(
    ("case", "target"),
    [
        pytest.param(case, target, id=f"{target}-{chips.label(case)}")
        for case in chips.CASES
        for target in ("finn", "hls4ml")
        if target == "finn" or case[0] is not chips.Gated  # It ends in a softmax.
    ],
)
def test_a_network_gives_the_same_codes(case, target, tmp_path):
    model, count = chips.converted(case)[2], 40 if target == "finn" else 8
    assert_same_codes(model, [model.encode(chips.hard_inputs(case[0], count))], tmp_path, target)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("target", "kinds"), [("finn", graphs.KINDS), ("hls4ml", NO_SOFTMAX)])
def test_random_operators_give_the_same_codes(seed, target, kinds, tmp_path):
    assert_same_codes(*graphs.random_model(seed, kinds, is_older=seed == 5), tmp_path, target)


def test_inputs_and_outputs_have_their_names_and_levels(tmp_path):
    def described(model, target="finn"):
        model.export_qonnx(tmp_path / "model.onnx", target=target)
        stored = onnx.load(tmp_path / "model.onnx")
        levels = {entry.key: json.loads(entry.value) for entry in stored.metadata_props}
        return [info.name for info in (*stored.graph.input, *stored.graph.output)], levels

    model = chips.converted(chips.CASES[0])[2]
    names, levels = described(model)
    assert (names, list(levels)) == (["input", "output"], ["input_levels", "output_levels"])
    assert described(model, "hls4ml") == (["input_codes", "output"], levels)
    codes = model.run(model.encode(chips.hard_inputs(chips.Residual, 8)))
    torch.testing.assert_close(
        torch.tensor(levels["output_levels"])[codes.long()], model.decode(codes)
    )
    names, levels = described(graphs.random_model(0, ["linear"], chains=2, length=1)[0])
    assert names == ["input0", "input1", "output0", "output1"]
    assert list(levels) == [f"{name}_levels" for name in names]


def test_an_output_may_be_an_input_or_be_read_again(tmp_path):
    builder = graphs.Builder(0)
    builder.input((4, 5))
    builder.linear(0), builder.linear(1)
    assert_same_codes(builder.model([0, 1, 2, 1]), builder.codes[:1], tmp_path, "finn")


def test_finn_gets_only_what_it_has_layers_for(tmp_path):
    chips.converted(chips.CASES[3])[2].export_qonnx(tmp_path / "model.onnx")
    model = ModelWrapper(str(tmp_path / "model.onnx"))
    layers = {"Conv", "MatMul", "MaxPool", "MultiThreshold", "Add", "Mul", "Concat"}
    assert {node.op_type for node in model.graph.node} <= layers | {"Reshape", "Transpose"}
    for node in model.get_nodes_by_op_type("MultiThreshold"):
        assert model.get_tensor_datatype(node.output[0]).bitwidth() <= 8


def test_qonnx_also_executes_the_graph_for_hls4ml(tmp_path):
    model, codes = graphs.random_model(1, ["convolution"], chains=1, length=1)
    model.export_qonnx(path := tmp_path / "model.onnx", batch_size=len(codes[0]), target="hls4ml")
    # Its float32 may round a product across a threshold.
    assert (in_qonnx(path, codes)[0] - model.run(*codes)).abs().max() <= 1


def test_what_cannot_be_exact_is_refused(tmp_path):
    layer, x, path = nn.Linear(4096, 2), torch.rand(8, 4096), tmp_path / "model.onnx"
    (prepared := integer.prepare_qat(layer, nuq.qconfig(nuq.OptimalObserver), x))(x)
    with pytest.raises(OverflowError, match="QONNX's float32 holds 25"):
        (wide := integer.convert(prepared)).export_qonnx(path)
    with pytest.raises(ValueError, match="'Softmax0' is a softmax"):
        graphs.random_model(0, ["softmax"])[0].export_qonnx(path, target="hls4ml")
    with pytest.raises(ValueError, match="target"):
        wide.export_qonnx(path, target="vitis")
    assert not list(tmp_path.iterdir())
    assert_same_codes(wide, [wide.encode(x)], tmp_path, "hls4ml")
