"""Writes an integer model as QONNX, in the form that FINN takes or in the one that hls4ml takes."""

import json

from nuq_observers.integer.operators import Graph
from nuq_observers.integer.operators.base import end_names, identifier
from nuq_observers.integer.qonnx_export.finn import FinnBuilder
from nuq_observers.integer.qonnx_export.hls4ml import Hls4mlBuilder
from nuq_observers.integer.qonnx_export.lowering import lowered, sources
from nuq_observers.storage import files

BUILDERS = {"finn": FinnBuilder, "hls4ml": Hls4mlBuilder}


def write(path: files.AnyPath, graph: Graph, batch: int, target: str) -> None:
    files.check_target(path)
    builder = BUILDERS[target](batch)
    inputs, outputs = end_names("input", len(graph.inputs)), end_names("output", len(graph.outputs))
    values = list(map(builder.input, inputs, graph.tensors))
    for number, op in graph.numbered():
        builder.prefix, builder.operator = identifier(number, op.name), op.name
        x = lowered(builder, op, [values[i] for i in sources(graph, op)])
        values.append(x._replace(low=0, high=graph.tensors[number].levels - 1))
    model = builder.model({o: values[n] for o, (n, _) in zip(outputs, graph.outputs, strict=True)})
    tables = *graph.inputs, *(table for _, table in graph.outputs)
    for name, table in zip(inputs + outputs, tables, strict=True):
        model.metadata_props.add(key=f"{name}_levels", value=json.dumps(table.values().tolist()))
    with files.replacing(path) as partial:
        partial.write_bytes(model.SerializeToString())
