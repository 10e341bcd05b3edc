"""Prepares the products without weights of an eager model, and lays them out in a converted one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nuq_observers._support.pickling import pickled
from nuq_observers.model import config, warm_start
from nuq_observers.model.discovery import RUN_FIRST, Finder
from nuq_observers.model.rules import Rules
from nuq_observers.model.sites import INPUT, Site
from nuq_observers.nn import forwards, hooks, members, watching
from nuq_observers.nn.names import join
from nuq_observers.nn.operands import OPERANDS, ROLES, Operands, operands_of
from nuq_observers.nn.replicas import Model, beside, unwrapped
from nuq_observers.observers.base import tell_length

Layout = dict[str, list[str]]  # The kinds of each module's products.
_KINDS = OPERANDS + ".kinds"


def finders(model: nn.Module, rules: Rules, qat: bool) -> dict[str, Finder]:
    """For each module whose products the rules ask for. This may fail, and `attach` cannot."""
    if is_prepared(model):
        raise ValueError("the model is already prepared: start from a float model")
    found = {}
    for path, (constructors, entries) in rules.select_products(model).items():
        for constructor in constructors.values():
            config.build(constructor, "activation", path, qat)
        found[path] = Finder(path, constructors, entries, qat)
    forwards.require_copyable(model, found)
    return found


def attach(model: Model, found: dict[str, Finder], start: nn.Module | None = None) -> Model:
    if not found:
        return model
    watching.watch(model, found)
    hooks.keep_tensors_dense(model)
    for module in map(model.get_submodule, found):
        module.register_state_dict_post_hook(_save_kinds)
        module.register_load_state_dict_pre_hook(_load_kinds)
    if start is not None:
        earlier = layout(start := beside(unwrapped(start), model))
        for path in earlier.keys() & found.keys():
            _restore(model.get_submodule(path), earlier[path], next(start.buffers()).device)
        quantizers = {
            Site(join(path, OPERANDS, name), INPUT): getattr(operand, hooks.ACTIVATION)
            for path in layout(model)
            for name, operand in operands_of(model.get_submodule(path)).named_children()
        }
        for site, quantizer in quantizers.items():
            units = getattr(site.quantizer_in(start), "equalization", None)
            if units is not None and (observer := config.observer_of(quantizer)) is not None:
                tell_length(observer, len(units.scale))
        warm_start.plan(start, model, quantizers)
    return model


def is_prepared(model: nn.Module) -> bool:
    return any(_finders(model))


def layout(model: nn.Module) -> Layout:
    """A graph's products are modules of their own, and have no part in this."""
    return {
        path: list(operands.kinds)
        for path, module in model.named_modules()
        if (operands := operands_of(module)) is not None and watching.may_multiply(module)
    }


def require_found(prepared: nn.Module) -> Layout:
    """The layout, if each entry of the mapping has met a product."""
    found, met = layout(prepared), dict[str, bool]()
    for module, finder in _finders(prepared):
        kinds = getattr(operands_of(module), "kinds", ())
        for entry, wanted in finder.entries.items():
            met[entry] = met.get(entry, False) or any(kind in wanted for kind in kinds)
    for entry in (entry for entry in met if not met[entry]):
        raise ValueError(
            f"the QConfigMapping's entry {entry} matches nothing: no batch ran such a product in a "
            "module that is quantized. Products with a weight, einsum, and attention kernels "
            "such as flash_attention_2 do not count."
        )
    return found


def lay_out(model: nn.Module, planned: Layout) -> None:
    """Gives a model that is not watched these operands, as yet without quantizers."""
    for path, kinds in planned.items():
        module = model.get_submodule(path)
        module.add_module(OPERANDS, Operands(kinds).train(module.training))
    watching.watch(model, dict.fromkeys(planned))


def detach(model: nn.Module) -> None:
    for module, _ in list(_finders(model)):
        members.drop_state_hook(module, _save_kinds)
        members.drop_load_hook(module, _load_kinds)
    for path in layout(model):
        delattr(model.get_submodule(path), OPERANDS)
    watching.unwatch(model)


def close(model: nn.Module) -> None:
    """For DDP, which must know all quantizers from the start."""
    training = [finder for _, finder in _finders(model) if finder.is_qat]
    if training and not layout(model):
        raise ValueError(f"{RUN_FIRST} wrapping the model in DDP")
    for finder in training:
        finder.is_closed = True


def _finders(model: nn.Module) -> Iterator[tuple[nn.Module, Finder]]:
    return ((m, finder) for m in model.modules() if (finder := watching.finder_of(m)) is not None)


def _restore(module: nn.Module, kinds: list[str], device: torch.device) -> None:
    finder, like = watching.finder_of(module), next(module.parameters(), None)
    for index, kind in enumerate(kinds):
        finder.put(module, index, kind, torch.empty(0, device=device) if like is None else like)
    finder.is_known = True


@pickled
def _save_kinds(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (operands := operands_of(module)) is not None:
        places = [list(ROLES).index(kind) for kind in operands.kinds]
        device = next(operands.buffers()).device
        state[prefix + _KINDS] = torch.tensor(places, dtype=torch.uint8, device=device)


@pickled
def _load_kinds(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """It runs before the children load, so that a model that has seen no batch has them too."""
    if (places := state.pop(prefix + _KINDS, None)) is not None:
        _restore(module, [list(ROLES)[round(i)] for i in places.tolist()], places.device)
