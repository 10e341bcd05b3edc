"""llama.cpp's mixes: the block type that each tensor of a file gets.

The command's help reads this module, so it imports the gguf package only when it needs it.
"""

import collections
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from nuq_observers._support import ao, checks, extras
from nuq_observers.model import config
from nuq_observers.model.rules import Rules
from nuq_observers.nn import inputs
from nuq_observers.nn.kinds import experts
from nuq_observers.nn.names import join
from nuq_observers.observers.factory import ByWeight
from nuq_observers.targets.gguf.blocks import TYPES, preset
from nuq_observers.targets.gguf.placement import Sources

_KEYS, _VALUES, _OUTPUT, _DOWN = "keys", "values", "attention's output", "down"
_ROLES = {"ATTN_K": _KEYS, "ATTN_OUT": _OUTPUT}
_ROLES |= dict.fromkeys(("ATTN_V", "ATTN_QKV", "ATTN_KV_B"), _VALUES)
_ROLES |= dict.fromkeys(("FFN_DOWN", "FFN_DOWN_EXP", "FFN_DOWN_SHEXP"), _DOWN)


class _Place(NamedTuple):
    """Of a tensor: it is in layer block `number` of `blocks`.

    Attributes:
        sharing: how many heads share their keys and values.
    """

    number: int
    blocks: int
    sharing: int


def _always(place: _Place) -> bool:
    return True


def _shared(place: _Place) -> bool:
    return place.sharing >= 4


def _first(count: int) -> Callable[[_Place], bool]:
    return lambda place: place.number < count


def _first_of(parts: int) -> Callable[[_Place], bool]:
    return lambda place: place.number < place.blocks // parts


def _half(place: _Place) -> bool:
    """The first and the last eighth, and every third between."""
    inner = range(place.blocks // 8, 7 * place.blocks // 8)
    return place.number not in inner or place.number in inner[2::3]


class Mix(NamedTuple):
    """The usual type, and for some roles wider ones, of which the first that applies counts.

    Attributes:
        among_eight: the type of attention's output in a mixture of eight experts.
    """

    usual: str
    values: Mapping[str, Callable[[_Place], bool]] = {}
    down: Mapping[str, Callable[[_Place], bool]] = {}
    output: str | None = None
    among_eight: str | None = None
    head: str = "q6_k"


MIXES = {
    "q2_k_s": Mix("q2_k", {"q4_k": _shared}, {"q4_k": _first_of(8)}),
    "q2_k": Mix("q2_k", {"q4_k": _shared, "q3_k": _always}, {"q3_k": _always}, "q3_k", "q5_k"),
    "q3_k_s": Mix("q3_k", among_eight="q5_k"),
    "q3_k_m": Mix(
        "q3_k",
        {"q5_k": _first(2), "q4_k": _always},
        {"q5_k": _first_of(16), "q4_k": _always},
        "q4_k",
        "q5_k",
    ),
    "q3_k_l": Mix("q3_k", {"q5_k": _always}, {"q5_k": _always}, "q5_k"),
    "mxfp4": Mix("mxfp4", head="q8_0"),
    "iq4_xs": Mix("iq4_xs", {"q5_k": _shared}, among_eight="q5_k"),
    "iq4_nl": Mix("iq4_nl", {"q5_k": _shared}, among_eight="q5_k"),
    "q4_0": Mix("q4_0"),
    "q4_k_s": Mix("q4_k", {"q5_k": _first(4)}, {"q5_k": _first_of(8)}, among_eight="q5_k"),
    "q4_k_m": Mix("q4_k", {"q6_k": _half}, {"q6_k": _half}, among_eight="q5_k"),
    "q5_0": Mix("q5_0"),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", {"q6_k": _half}, {"q6_k": _half}),
    "q5_1": Mix("q5_1"),
    "q6_k": Mix("q6_k"),
    "q8_0": Mix("q8_0", head="q8_0"),
}
ALIASES = {name: f"{name}_m" for name in ("q3_k", "q4_k", "q5_k")}
NAMES = (*MIXES, *ALIASES)
FOR_BITS = {2: "q2_k", 3: "q3_k_m", 4: "iq4_xs", 5: "q5_k_s", 6: "q6_k", 7: "q6_k", 8: "q8_0"}


def mix(model: nn.Module, name: str) -> ao.QConfigMapping:
    """The types that `llama-quantize` gives a model's tensors, the embedding and the head included.

    Args:
        model: a causal language model of transformers. Only its shapes are read.
        name: one of llama.cpp's mixes, such as "q4_k_m", in either case.

    Returns:
        A QConfigMapping for `quantize_model` or `prepare_qat`.
    """
    name = name.lower() if isinstance(name, str) else name
    checks.one_of("name", name, NAMES)
    chosen, mapping = MIXES[ALIASES.get(name, name)], ao.QConfigMapping()
    types = types_of(chosen, model, inner_layers(model)) | types_of_ends(chosen, model)
    mapping.module_name_qconfigs.update(qconfigs(types))
    return mapping


def ends_of(model: Any) -> tuple[str, str]:
    """The names of the embedding and the head."""
    if getattr(model, "get_output_embeddings", lambda: None)() is None:
        raise TypeError(
            f"model must be a causal language model of transformers, got {type(model).__name__}"
        )
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def heads_of(settings: Any) -> tuple[int, int]:
    """Of queries, and of keys and values. Both are one if a configuration has no single number."""
    heads = getattr(settings := settings.get_text_config(), "num_attention_heads", None)
    shared = getattr(settings, "num_key_value_heads", None) or heads
    return (heads, shared) if isinstance(heads, int) and isinstance(shared, int) else (1, 1)


def inner_layers(model: nn.Module) -> list[str]:
    """Those with matrices, but for the head, the routers and any vision tower."""
    skip = ends_of(model)[1], *experts.routers(model), *Sources(model).others
    return list(Rules.of(config.qconfig(preset("q8_0")), skip).select(model))


def columns_of(model: nn.Module, layers: Sequence[str]) -> dict[str, int]:
    """By the name of each weight."""
    return {
        join(name, key): columns
        for name in layers
        for key, (_, columns) in inputs.input_shapes(model.get_submodule(name)).items()
    }


def types_of(chosen: Mix, model: nn.Module, layers: Sequence[str]) -> dict[str, str]:
    """By the name of each weight."""
    return _types(chosen, columns_of(model, layers), model.config)


def types_of_ends(chosen: Mix, model: nn.Module, both: str | None = None) -> dict[str, str]:
    """Of the embedding and the head. `both` takes the place of the mix's types."""
    head = both or chosen.head
    types = head if is_tied(model) else both or chosen.usual, head
    columns = columns_of(model, ends_of(model))
    return {name: fitting(own, columns[name]) for name, own in zip(columns, types, strict=True)}


def fitting(name: str, columns: int) -> str:
    """The type, or the one that takes its place in rows of this length."""
    return TYPES[name].narrow or name if columns % TYPES[name].width else name


def qconfigs(types: Mapping[str, str]) -> dict[str, Any]:
    """From each weight's type to each layer's QConfig."""
    made = {name: config.qconfig(preset(name)) for name in set(types.values())}
    layers = collections.defaultdict[str, dict[str, Any]](dict)
    for name, own in types.items():
        layer, _, key = name.rpartition(".")
        layers[layer][key] = made[own]

    def joined(own: dict[str, Any]) -> Any:
        first, *others = own.values()
        factories = ByWeight({key: each.weight for key, each in own.items()})
        return first._replace(weight=factories) if set(others) - {first} else first

    return {layer: joined(own) for layer, own in layers.items()}


def file_type(tensors: Mapping[str, tuple[str, Sequence[int]]], settings: Any) -> str:
    """A file is called after the mix that gives most of its matrices their type.

    Args:
        tensors: the type and the shape of each, by its name in the file.
        settings: the model's configuration.
    """
    inner = {key: own for key, own in tensors.items() if key.startswith("blk.") and own[1][1:]}
    types = {key: kind for key, (kind, _) in inner.items()}
    columns = {key: shape[-1] for key, (_, shape) in inner.items()}
    usual = collections.Counter(types.values()).most_common()[0][0]
    if usual not in TYPES:
        return "ALL_F32" if usual == "f32" else f"MOSTLY_{usual.upper()}"

    def likeness(name: str) -> tuple[int, bool]:
        own = _types(MIXES[name], columns, settings)
        return sum(own[key] == types[key] for key in types), MIXES[name].usual == usual

    name = max(MIXES, key=likeness)
    return f"MOSTLY_{name.upper()}" + "_MOE" * (name == "mxfp4")


def _types(chosen: Mix, columns: Mapping[str, int], settings: Any) -> dict[str, str]:
    """The names are those of transformers or of GGUF."""
    settings, (heads, shared) = settings.get_text_config(), heads_of(settings)
    counts = ("num_local_experts", "num_experts", "n_routed_experts")
    has_eight = any(getattr(settings, key, None) == 8 for key in counts)
    parts = {name: re.search(r"\.(\d+)\.(.+?)(\.weight)?$", name) for name in columns}
    roles = {name: own and _roles().get(own[2]) for name, own in parts.items()}
    numbers = {name: int(own[1]) for name, own in parts.items() if own}
    sharing, blocks = heads // shared, max(numbers.values(), default=0) + 1
    with_values = sorted(numbers[name] for name, role in roles.items() if role == _VALUES)

    def wider(rules: Mapping[str, Any], number: int, count: int) -> str:
        place = _Place(number, count, sharing)
        return next((name for name, applies in rules.items() if applies(place)), chosen.usual)

    def asked(name: str, role: str | None) -> str:
        if role in (_KEYS, _VALUES) and has_eight:
            return "q8_0"
        if role == _VALUES:
            own = wider(chosen.values, with_values.index(numbers[name]), len(with_values))
            is_70b = blocks == 80 and sharing > 1
            return "q5_k" if is_70b and own in ("q3_k", "q4_k") else own
        if role == _OUTPUT:
            return (chosen.among_eight if has_eight else chosen.output) or chosen.usual
        return wider(chosen.down, numbers[name], blocks) if role == _DOWN else chosen.usual

    return {name: fitting(asked(name, role), columns[name]) for name, role in roles.items()}


@functools.cache
def _roles() -> dict[str, str]:
    """By what follows the number of the layer block in a tensor's name."""
    with extras.required("gguf"):
        import gguf

    roles = {}
    for key, role in _ROLES.items():
        tensor = gguf.MODEL_TENSOR[key]
        for name in (gguf.TENSOR_NAMES[tensor], *gguf.TensorNameMap.block_mappings_cfg[tensor]):
            roles[name.partition("{bid}.")[2]] = role
    return roles
