"""Takes a folder with model.onnx and input.npy, and writes output.npy and estimates.json.

FINN+ does not import `build_dataflow` without Vivado. So this calls the transformations of its
`estimate_only_dataflow_steps` one by one, in their order and with their defaults.
"""

import functools
import importlib
import json
import os
import re
import sys
from pathlib import Path

import finn.custom_op.fpgadataflow.rtl  # noqa: F401  (It registers the Reshape layer.)
import numpy as np
from finn.analysis.fpgadataflow.dataflow_performance import dataflow_performance
from finn.analysis.fpgadataflow.op_and_param_counts import aggregate_dict_keys, op_and_param_counts
from finn.analysis.fpgadataflow.res_estimation import res_estimation
from finn.core.onnx_exec import execute_onnx
from qonnx.core.modelwrapper import ModelWrapper

PART, CYCLES = "xczu7ev-ffvc1156-2-e", 10_000
BASES = "finn.custom_op.fpgadataflow"
QONNX, FINN = "qonnx.transformation.", "finn.transformation."
DATAFLOW, ABSORB = FINN + "fpgadataflow.", FINN + "streamline.absorb."
TO_HARDWARE = DATAFLOW + "convert_to_hw."
SHAPES, TYPES = QONNX + "infer_shapes.InferShapes", QONNX + "infer_datatypes.InferDataTypes"
LAYOUTS = QONNX + "infer_data_layouts.InferDataLayouts"
NAMES = QONNX + "general.GiveUniqueNodeNames"
STREAMLINE, POOLS = FINN + "streamline.Streamline", FINN + "streamline.reorder.MakeMaxPoolNHWC"
TRANSPOSES = ABSORB + "AbsorbConsecutiveTransposes"
FLATTEN = FINN + "move_reshape.RemoveCNVtoFCFlatten"
WEIGHTS = DATAFLOW + "minimize_weight_bit_width.MinimizeWeightBitWidth"
MINIMIZE = [
    *(WEIGHTS, DATAFLOW + "minimize_accumulator_width.MinimizeAccumulatorWidth", TYPES),
    *(FINN + "streamline.round_thresholds.RoundAndClipThresholds", TYPES, WEIGHTS, TYPES),
]


def transformed(model, *steps):
    """A step is the full name of a transformation, or a tuple of that and its arguments."""
    for step in steps:
        name, *arguments = [step] if isinstance(step, str) else step
        module, _, cls = name.rpartition(".")
        model = model.transform(getattr(importlib.import_module(module), cls)(*arguments))
    return model


def streamlined(model):
    model = transformed(
        model,
        FINN + "qonnx.convert_qonnx_to_finn.ConvertQONNXtoFINN",
        *(SHAPES, QONNX + "fold_constants.FoldConstants", NAMES),
        *(QONNX + "general.GiveReadableTensorNames", TYPES),
        QONNX + "general.RemoveStaticGraphInputs",
        *(ABSORB + "AbsorbScalarBiasIntoMultiThreshold", STREAMLINE),
    )
    if model.get_nodes_by_op_type("Conv"):
        lower = QONNX + "lower_convs_to_matmul.LowerConvsToMatMul"
        absorb = ABSORB + "AbsorbTransposeIntoMultiThreshold"
        model = transformed(model, lower, POOLS, absorb, POOLS, TRANSPOSES)
    return transformed(model, STREAMLINE, LAYOUTS, QONNX + "general.RemoveUnusedTensors")


def in_hardware_layers(model):
    return transformed(
        model,
        TO_HARDWARE + "quantized_matrix_vector_activation.InferQuantizedMatrixVectorActivation",
        TO_HARDWARE + "vector_vector_activation.InferVectorVectorActivation",
        (TO_HARDWARE + "requant.InferRequantLayer", 9),
        TO_HARDWARE + "thresholding.InferThresholdingLayer",
        TO_HARDWARE + "pool.InferPool",
        *(TO_HARDWARE + "conv_inp_gen.InferConvInpGen", FLATTEN),
        TO_HARDWARE + "concat.InferConcatLayer",
        TO_HARDWARE + "elementwise_binary_operation.InferElementwiseBinaryOperation",
        TO_HARDWARE + "duplicate_streams.InferDuplicateStreamsLayer",
        *(TRANSPOSES, FLATTEN, NAMES, LAYOUTS, TYPES, SHAPES),
        *(TO_HARDWARE + "reshape.InferReshape", TO_HARDWARE + "shuffle.InferShuffle"),
        *MINIMIZE,
    )


def executed(model, codes):
    """The HLS and RTL variants of a layer run only in vendor tools, and their base in Python."""
    for node in model.graph.node:
        assert node.domain.startswith(BASES), node.op_type
        node.op_type, node.domain = re.sub("_(hls|rtl)$", "", node.op_type), BASES
    model.set_opset_import(BASES, 1)
    for sample in codes:
        tensors = execute_onnx(model, {model.graph.input[0].name: sample[None]}, True)
        for name in (name for node in model.graph.node for name in (*node.input, *node.output)):
            kind = model.get_tensor_datatype(name)  # Python would not notice an overflow.
            assert kind.is_integer(), name
            assert kind.min() <= tensors[name].min() <= tensors[name].max() <= kind.max(), name
        yield tensors[model.graph.output[0].name][0]


def main(folder):
    os.environ["FINN_BUILD_DIR"] = str(folder / "build")
    model = in_hardware_layers(streamlined(ModelWrapper(str(folder / "model.onnx"))))
    split = DATAFLOW + "create_dataflow_partition.CreateDataflowPartition", str(folder)
    *host, partition = transformed(model, split).graph.node
    assert partition.op_type == "StreamingDataflowPartition", partition.op_type
    codes = np.load(folder / "input.npy")
    for node in host:  # FINN leaves it to the host to put an image's channels last.
        assert (len(host), node.op_type) == (1, "Transpose"), [node.op_type for node in host]
        codes = codes.transpose(node.attribute[0].ints)

    (path,) = (
        attribute.s.decode() for attribute in partition.attribute if attribute.name == "model"
    )
    model = transformed(
        ModelWrapper(path),
        *((DATAFLOW + "specialize_layers.SpecializeLayers", PART), NAMES, SHAPES, TYPES),
        *((DATAFLOW + "set_folding.SetFolding", CYCLES), NAMES, *MINIMIZE),
        DATAFLOW + "annotate_cycles.AnnotateCycles",
    )
    resources = model.analysis(functools.partial(res_estimation, fpgapart=PART))
    estimates = {
        "layers": [node.op_type for node in model.graph.node],
        "counts": aggregate_dict_keys(model.analysis(op_and_param_counts)),
        "resources": aggregate_dict_keys(resources),
        "performance": model.analysis(dataflow_performance),
    }
    (folder / "estimates.json").write_text(json.dumps(estimates, default=float))
    np.save(folder / "output.npy", np.stack(list(executed(model, codes))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
