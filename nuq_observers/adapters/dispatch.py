"""The calls that take a model whoever prepared it, and pass it to the adapter that knows it."""

import os

from torch import nn

from nuq_observers._support import checks, ranks
from nuq_observers.adapters import eager, graphs
from nuq_observers.model import config, products
from nuq_observers.model.conversion import ConvertsElsewhere
from nuq_observers.model.plan import Plan
from nuq_observers.model.preparation import require_float_model
from nuq_observers.nn.replicas import Model, unwrapped
from nuq_observers.storage import loading


def convert(prepared: Model, *, inplace: bool = False) -> Model:
    """Packs the weights of a prepared model, and freezes the levels of its activations.

    After QAT, the packed weights equal the fake-quantized weights of `eval()` bit for bit. A layer
    under `disable_fake_quant` stays float, unless all layers are so. On an error the model is
    unchanged, even with `inplace`.

    Args:
        prepared: the result of `prepare` or `prepare_qat`, ours or torch.ao's, eager or FX. A model
            inside DDP, FSDP2 or torch.compile comes back as a plain, unsharded one.
        inplace: changes `prepared` itself, and not a copy.
    """
    model = unwrapped(prepared)
    if isinstance(model, ConvertsElsewhere):
        raise ValueError("the model comes from nuq.integer: call nuq.integer.convert")
    if inplace and any(hasattr(p, "full_tensor") for p in prepared.parameters()):
        raise ValueError("a sharded model cannot be converted in place")
    if not graphs.is_prepared_graph(model):
        checks.module("model", model)
        products.require_found(model)
        if not any(map(config.is_quantizer, model.modules())):
            raise ValueError(
                "the model has no observers: call nuq.prepare or nuq.prepare_qat first"
            )
        return _plan(model, prepared).applied(model, inplace)
    if any(hasattr(child, "convert") for child in model.children()):
        raise ValueError("the model comes from prepare_pt2e: call torchao's convert_pt2e")
    graph = graphs.with_plain_layers(model)
    graph = _plan(graph, prepared).applied(graph, inplace)
    if inplace:
        vars(model).clear()
        vars(model).update(vars(graph))
        model.graph = graph.graph
    return model if inplace else graph


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Loads a file from `save` into a copy of `model`.

    The result takes its dtypes from the file, and its devices and training mode from `model`.

    Args:
        model: a float model that gives the architecture. It is not changed. One on the meta device
            loads onto the CPU, and its float weights are never built. For the checkpoint of an FX
            model, pass the result of the same `prepare_fx` call, which need not be calibrated.
        path: the file.
    """
    if graphs.is_prepared_graph(model):
        model = graphs.with_plain_layers(model)
    else:
        require_float_model(model)
    with loading.open_shard(path) as file, loading.reading(path):
        return loading.Reader([file]).build(model)


def _plan(prepared: nn.Module, wrapped: nn.Module) -> Plan:
    with ranks.among_replicas(wrapped):
        plan = eager.plan(prepared)
    if not plan.layers and not plan.activations:
        raise ValueError("the model has nothing to quantize: check its qconfig")
    return plan
