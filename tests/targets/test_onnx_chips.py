"""`export_onnx` of integer models, against their own codes and ONNX Runtime's choice of kernels."""

import collections

import chips
import graphs
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import nuq_observers as nuq
from nuq_observers import integer
from nuq_observers.integer.model import graph_of

UNIFORM = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)


def converted(weight, activation=None, cls=chips.Residual):
    x = chips.samples(cls, 64)
    (
        prepared := integer.prepare_qat(
            chips.network(cls).train(), nuq.qconfig(weight, activation), x
        )
    )(x)
    return integer.convert(prepared), x


@pytest.mark.filterwarnings("ignore:these layers will run in float")
@pytest.mark.parametrize("seed", range(3))
def test_random_operators_give_nearly_all_codes(seed, tmp_path):
    model, codes = graphs.random_model(seed, chains=24, length=2, is_wide=seed == 2)
    x = tuple(table.decode(own) for table, own in zip(graph_of(model).inputs, codes, strict=True))
    nuq.export_onnx(model, x, path := tmp_path / "m.onnx", verify=False, external_data=False)
    onnx.checker.check_model(path, full_check=True)
    feed = {f"input{number}": own.numpy() for number, own in enumerate(x)}
    for found, wanted in zip(
        onnxruntime.InferenceSession(path).run(None, feed), model(*x), strict=True
    ):
        assert torch.from_numpy(found).isclose(wanted).float().mean() > 0.97


@pytest.mark.parametrize("weight", [nuq.APoTObserver.with_args(axis=0), UNIFORM])
def test_at_8_uniform_bits_every_product_and_sum_gets_an_integer_kernel(weight, tmp_path):
    (model, x), path = converted(weight), tmp_path / "m.onnx"
    assert nuq.export_onnx(model, (x,), path, input_names=["x"]) < 0.01
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    (found,) = onnxruntime.InferenceSession(path, options).run(None, {"x": x[:3].numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x[:3]), atol=0.02, rtol=0)
    nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    kinds = collections.Counter(node.op_type for node in nodes)
    assert [kinds[kind] for kind in ("QLinearConv", "QLinearAdd", "QGemm")] == [3, 1, 1]
    stored = onnx.load(path).graph
    assert not {node.domain for node in stored.node} - {""}
    nibbles = sum(tensor.data_type == onnx.TensorProto.UINT4 for tensor in stored.initializer)
    assert nibbles == (0 if weight is UNIFORM else 4)


def test_uneven_activations_are_right_and_named_as_slow(tmp_path):
    model, x = converted(nuq.APoTObserver, nuq.APoTObserver)
    with pytest.warns(UserWarning, match="'stem.0', 'depthwise'.* not evenly spaced"):
        assert nuq.export_onnx(model, (x,), tmp_path / "m.onnx") < 0.01


@pytest.mark.filterwarnings("error:the file is written")
def test_examples_of_any_float_type_verify_the_file(tmp_path):
    model, x = converted(nuq.APoTObserver)
    assert nuq.export_onnx(model, (x.bfloat16(),), tmp_path / "m.onnx") < 0.01


def test_what_cannot_be_written_leaves_no_file(tmp_path):
    (model, x), path = converted(nuq.APoTObserver), tmp_path / "m.onnx"
    older, _ = graphs.random_model(0, ["linear"], is_older=True)
    prepared = integer.prepare(nn.Linear(8, 2), nuq.qconfig(nuq.APoTObserver), x)
    for error, message, given, options in (
        (TypeError, "only prepared", prepared, {}),
        (TypeError, "takes no opset_version", model, {"opset_version": 17}),
        (ValueError, "must have 1 names", model, {"output_names": ["a", "b"]}),
        (ValueError, "thresholds for each channel", older, {}),
    ):
        with pytest.raises(error, match=message):
            nuq.export_onnx(given, (x,), path, **options)
    assert not list(tmp_path.iterdir())
