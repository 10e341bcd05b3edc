"""A private copy of a model to calibrate. It borrows the weights, if need be block by block."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from nuq_observers._support import memory
from nuq_observers.model import batches as batching
from nuq_observers.model import products
from nuq_observers.model.batches import Numbered
from nuq_observers.model.preparation import attach
from nuq_observers.model.rules import Rules
from nuq_observers.model.watchers import CopyOnWrite, unwatched
from nuq_observers.nn import forwards, members, offload
from nuq_observers.nn.replicas import copy_sharing

_CONTAINERS = nn.ModuleList, nn.Sequential


class Workspace:
    """Nothing that runs here changes the caller's model.

    Attributes:
        model: the float copy, in `eval()`.
        device: where batches go.
        streams: whether weights are elsewhere until their block runs.
    """

    def __init__(self, model: nn.Module, device: torch.device | None = None) -> None:
        borrowed = {id(p): _borrowed(p) for p in model.parameters()}
        self.model = copy_sharing(model, stand_ins=borrowed).eval()
        self._original = model
        offload.retie(self.model)
        self.weights = weights = offload.Weights(self.model, device)
        tensors = (*self.model.parameters(), *self.model.buffers())
        self.device = device or next(map(weights.home, tensors), None)
        self.streams = streams(self.model, device)
        if self.streams:
            weights.device = self.device
            offload.remove_hooks(self.model)
        for module in self.model.modules():
            # Otherwise each waiting batch would keep the keys and values of every block.
            if getattr(config := vars(module).get("config"), "use_cache", None) is True:
                config.use_cache = False  # type: ignore[union-attr]
            if isinstance(module, nn.TransformerEncoder):  # Nested, it gives zeros for padding.
                module.use_nested_tensor = False
            for key, buffer in members.buffers(module).items() if self.streams else ():
                members.buffers(module)[key] = None if buffer is None else weights.fetch(buffer)
        self.trim = memory.Trimmer()
        self.guard = CopyOnWrite(self.model.parameters())

    def prepared(self, rules: Rules) -> tuple[nn.Module, dict[str, Any]]:
        """A second copy, with observers, and the QConfig of each of its layers."""
        twin = copy_sharing(self.model, self.model.parameters())
        finders = products.finders(twin, rules, qat=False)
        attach(twin, chosen := rules.select(twin), inplace=True, qat=False)
        products.attach(twin, finders)
        forwards.require_copyable(self._original, chosen)
        return twin, chosen

    def batches(self, batches: Iterable[Any]) -> Iterator[Numbered]:
        def attempt(*batch: Any) -> None:
            self.run(self.model, batch)

        has_decoder = batching.is_encoder_decoder(self.model)
        return batching.without_padding(batching.each_batch(batches), attempt, has_decoder)

    def run(self, model: nn.Module, batch: Numbered) -> Any:
        """`model` is one of the copies."""
        with self.loading(model), self.guard:
            return batching.run_batch(model, *batch, self.device)

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        """cuDNN has no backward pass for a recurrent layer in `eval()`."""
        with torch.enable_grad(), contextlib.ExitStack() as exits:
            if any(isinstance(module, nn.RNNBase) for module in self.model.modules()):
                exits.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield

    def block_bytes(self) -> int:
        """The size of the largest block that has to be loaded."""
        sizes = (sum(p.nbytes for p in b.parameters()) for b in blocks(self.model).values())
        return max(sizes, default=0) * self.streams

    @contextlib.contextmanager
    def loading(self, model: nn.Module) -> Iterator[None]:
        """Meanwhile a block has its weights while a batch is inside it, and other layers always."""
        if not self.streams:
            yield
            return
        stack = list(blocks(model).values())
        inside = {module for block in stack for module in block.modules()}
        loans = _Loans(self.weights)
        with contextlib.ExitStack() as exits:
            exits.callback(loans.end)
            loans.take([module for module in model.modules() if module not in inside])
            for block in stack:
                take = functools.partial(loans.take, list(block.modules()))
                give = functools.partial(loans.give, list(block.modules()))
                exits.enter_context(block.register_forward_pre_hook(take, prepend=True))
                exits.enter_context(block.register_forward_hook(give))
            yield


def streams(model: nn.Module, device: torch.device | str | None) -> bool:
    """Whether the work on `device` loads one layer block at a time."""
    return device is not None or offload.Weights(model).are_offloaded


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the model's outermost lists and Sequentials."""
    found = {}
    for name, child in model.named_children():
        if isinstance(model, _CONTAINERS) and not isinstance(child, (*_CONTAINERS, nn.ModuleDict)):
            found[name] = child
        else:
            found |= {f"{name}.{inner}": block for inner, block in blocks(child).items()}
    return found


class _Loans:
    """Counts the users of each module's weights. The methods serve as hooks."""

    def __init__(self, weights: offload.Weights) -> None:
        self.weights = weights
        self.users: collections.Counter[nn.Module] = collections.Counter()
        self.placeholders: dict[nn.Module, dict[str, Any]] = {}

    def take(self, modules: list[nn.Module], *call: Any) -> None:
        loaded: dict[int, nn.Parameter] = {}
        self.users.update(modules)
        for module in (m for m in modules if m not in self.placeholders):
            self.placeholders[module] = dict(members.parameters(module))
            for key, p in module.named_parameters(recurse=False, remove_duplicate=False):
                if id(p) not in loaded:
                    with unwatched():
                        loaded[id(p)] = nn.Parameter(self.weights.fetch(p), False)
                members.parameters(module)[key] = loaded[id(p)]

    def give(self, modules: list[nn.Module], *call: Any) -> None:
        self.users.subtract(modules)
        for module in modules:
            if not self.users[module]:
                members.parameters(module).update(self.placeholders.pop(module))

    def end(self) -> None:
        for module, parameters in self.placeholders.items():
            members.parameters(module).update(parameters)


def _borrowed(parameter: nn.Parameter) -> nn.Parameter:
    if type(parameter) is not nn.Parameter:
        return parameter
    twin = nn.Parameter(parameter.data, False)
    vars(twin).update(vars(parameter))
    return twin
