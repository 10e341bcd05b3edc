"""Column scales that no file has to store, because the norm or the rows before a layer take them.

No architecture is named here. A fold is made where a trial shows that it changes no output.
"""

import collections
import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nuq_observers._support.tracing import statistics_mode
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.workspace import Workspace, blocks
from nuq_observers.nn import members, offload
from nuq_observers.nn.basis import column_scale
from nuq_observers.nn.history import COLUMN_SCALES
from nuq_observers.nn.kinds import kind_of, weight_view
from nuq_observers.nn.packed import packed_weights
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.targets.gguf.mixes import ends_of, heads_of

_TRIAL_TOKENS, _TOLERANCE = 16, 1e-5
_SHARE = 0.7  # Of the differences between the columns, in logarithms, that are evened out.


class Fold(NamedTuple):
    """The last outputs of `source` are multiplied by scales, and the columns of `readers` divided.

    Attributes:
        channels: which of those outputs each column reads. Heads may share their values.
        offset: what a norm adds to its weight to get its gain. None for a Linear.
    """

    source: str
    readers: tuple[str, ...]
    channels: Tensor
    offset: float | None

    @property
    def outputs(self) -> int:
        return int(self.channels.max()) + 1


def fold_column_scales(model: Model, *, template: Any = None, inplace: bool = False) -> Model:
    """A float model that computes the same, and whose columns are more alike in size.

    It stands in for `column_scales=True`, for which GGUF has no place. The scales go into the norm
    or the rows before each Linear, wherever the architecture allows that.

    Args:
        model: a float causal language model of transformers. It may be offloaded.
        template: the `Template` of its export, which may rule out some folds.
        inplace: changes `model` itself, and not a copy.
    """
    require_float_model(model)
    ends_of(model)
    folds = find(model, template)
    apply(model := model if inplace else copy_sharing(model), folds)
    return model


def find(model: Any, template: Any = None) -> list[Fold]:
    """Without those that would change a tensor whose form in the template is unknown."""
    kept = {name.rpartition(".")[0] for name in template.placement.kept} if template else set()
    with statistics_mode():
        return [fold for fold in _sound(model) if kept.isdisjoint((fold.source, *fold.readers))]


def _sound(model: Any) -> list[Fold]:
    """Layer blocks that are built alike are tried together."""
    space, count = Workspace(model), model.get_input_embeddings().weight.shape[0]
    batch = 0, {"input_ids": torch.arange(_TRIAL_TOKENS, device="cpu")[None] * 7 % count}
    with _tracing(space.model) as calls:
        expected = space.run(space.model, batch).logits.float()
    alike = collections.defaultdict[Any, dict[Any, list[Fold]]](dict)
    for fold in _candidates(space.model, calls):
        names = re.sub(r"\.\d+\.", "..", " ".join([fold.source, *fold.readers]))
        source, _, readers = names.partition(" ")
        alike[readers].setdefault((source, fold.outputs), []).append(fold)

    def changes_nothing(folds: list[Fold]) -> bool:
        with _trying(space.model, folds):
            actual = space.run(space.model, batch).logits
        return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())

    return [f for own in alike.values() for f in next(filter(changes_nothing, own.values()), [])]


@torch.no_grad()
def apply(model: nn.Module, folds: Sequence[Fold]) -> None:
    # On the CPU, every run finds the very same scales.
    weights = offload.Weights(model, torch.device("cpu"))

    def scales_of(fold: Fold) -> Tensor:
        layers: Any = map(model.get_submodule, fold.readers)
        matrices = [weight_view(m, m.weight).to_matrix(weights.fetch(m.weight)) for m in layers]
        logs = column_scale(torch.cat(matrices), None).float().log()
        logs = logs[fold.channels.argsort(stable=True)].view(fold.outputs, -1).mean(1)
        return (_SHARE * (logs - logs.median())).exp()

    for (source, readers, channels, offset), scale in [(f, scales_of(f)) for f in folds]:
        layer: Any = model.get_submodule(source)
        if offset is None:
            rows = weight_view(layer, layer.weight).matrix_shape[0]
            factor = nn.functional.pad(scale, (rows - len(scale), 0), value=1)
            _multiply_matrix(layer, factor[:, None])
        else:
            # The columns make up for the rounding of the new gain.
            old = weights.fetch(layer.weight)
            new = _rounded_like(old, (old.float() + offset) * scale - offset)
            scale = (new.float() + offset) / (old.float() + offset)
            is_sound = scale.isfinite() & (scale > 0)
            factor = scale = scale.where(is_sound, 1)
            _replace(layer, "weight", new.where(is_sound, old))
        if getattr(layer, "bias", None) is not None:
            _replace(layer, "bias", _rounded_like(old := weights.fetch(layer.bias), old * factor))
        for reader in readers:
            _multiply_matrix(model.get_submodule(reader), 1 / scale[channels][None])


def note(quantized: nn.Module, folds: Sequence[Fold]) -> None:
    """Tells each packed weight's history that its columns were scaled."""
    for layer in (quantized.get_submodule(name) for fold in folds for name in fold.readers):
        for weight in packed_weights(layer).values():
            weight.history = weight.history.then(COLUMN_SCALES).explained(weight.history.left_out)


def _multiply_matrix(layer: Any, factor: Tensor) -> None:
    factor = factor.T if kind_of(layer).transposed_groups(layer) else factor
    offload.change(layer, "weight", lambda weight: weight * factor.to(weight.device))


def _replace(layer: nn.Module, key: str, value: Tensor) -> None:
    offload.change(layer, key, lambda _: value)


def _rounded_like(old: Tensor, new: Tensor) -> Tensor:
    """What came from a checkpoint of 16 bits can then be stored in those again."""
    dtypes = torch.bfloat16, torch.float16, old.dtype
    return new.to(next(d for d in dtypes if old.to(d).to(old.dtype).equal(old))).to(old.dtype)


class _Call(NamedTuple):
    name: str
    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def x(self) -> Any:
        return self.args[0]


@contextlib.contextmanager
def _tracing(model: nn.Module) -> Iterator[list[list[_Call]]]:
    """For each layer block, the calls of the modules that have a weight."""

    def keep(calls: list[_Call], *call: Any) -> None:
        if (own := _Call(*call)).args and isinstance(own.x, Tensor):
            calls.append(own)

    found: list[list[_Call]] = []
    with contextlib.ExitStack() as exits:
        for prefix, block in blocks(model).items():
            found.append([])
            for name, layer in block.named_modules(prefix=prefix):
                if members.parameters(layer).get("weight") is not None:
                    hook = functools.partial(keep, found[-1], name)
                    exits.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield found


def _candidates(model: nn.Module, traced: list[list[_Call]]) -> Iterator[Fold]:
    """For the layers that share an input: its norm, or each of the layers that came just before."""
    owners = members.parameter_owners(model)
    uses = collections.Counter(call.name for calls in traced for call in calls)
    for calls in traced:
        calls = [c for c in calls if uses[c.name] == owners[id(c.layer.weight)] == 1]
        sharing = collections.defaultdict[int, list[_Call]](list)
        for call in calls:
            if kind_of(call.layer).is_dense and kind_of(call.layer).is_plain(call.layer):
                sharing[id(call.x)].append(call)
        before: list[_Call] = []
        for readers in sharing.values():
            x, names = readers[0].x, tuple(call.name for call in readers)
            norms = [c for c in calls if c.output is x and c.layer.weight.shape == x.shape[-1:]]
            for norm in norms:
                if (offset := _offset(norm)) is not None:
                    yield Fold(norm.name, names, torch.arange(x.shape[-1], device="cpu"), offset)
            for source in () if norms else reversed(before):
                for channels in _ways_to_read(model.config, x.shape[-1], source.output.shape[-1]):
                    yield Fold(source.name, names, channels, None)
            before = readers


def _ways_to_read(config: Any, columns: int, outputs: int) -> Iterator[Tensor]:
    """As they are, or as values that several heads share."""
    channels, (heads, shared) = torch.arange(columns, device="cpu"), heads_of(config)
    if columns <= outputs:
        yield channels
    if shared < heads and columns % heads == 0 and (count := columns // heads * shared) <= outputs:
        yield channels[:count].view(shared, 1, -1).expand(-1, heads // shared, -1).flatten()


def _offset(norm: _Call) -> float | None:
    """None unless twice the gain and the bias give twice the output. Gemma's gain has one more."""
    keys = dict(norm.layer.named_parameters()).keys()

    def output(size: float, offset: float) -> Tensor:
        values = {"weight": size - offset, "bias": size}
        own = {key: norm.x.new_full(norm.layer.weight.shape, values[key]) for key in keys}
        return torch.func.functional_call(norm.layer, own, norm.args, norm.kwargs)

    offsets = (0.0, 1.0) if keys <= {"weight", "bias"} else ()
    return next((own for own in offsets if output(2, own).allclose(2 * output(1, own))), None)


@contextlib.contextmanager
def _trying(model: nn.Module, folds: list[Fold]) -> Iterator[None]:
    """Scales the activations as the folds would. Powers of two round nothing."""

    def multiply(scale: Tensor, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output * nn.functional.pad(scale, (output.shape[-1] - len(scale), 0), value=1).to(
            output
        )

    def divide(scale: Tensor, layer: nn.Module, args: Any) -> Any:
        return args[0] / scale.to(args[0]), *args[1:]

    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as exits:
        for fold in folds:
            scale = 2.0 ** torch.randint(3, (fold.outputs,), generator=generator, device="cpu")
            hook = functools.partial(multiply, scale)
            exits.enter_context(model.get_submodule(fold.source).register_forward_hook(hook))
            for layer in map(model.get_submodule, fold.readers):
                hook = functools.partial(divide, scale[fold.channels])
                exits.enter_context(layer.register_forward_pre_hook(hook))
        yield
