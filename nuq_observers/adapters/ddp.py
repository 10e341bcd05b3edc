"""Keeps the quantizers of DDP's replicas equal.

Ranks may take different branches, so a quantizer must not start a collective call. The wrapper's
forward passes are the one thing that all ranks share. They set the schedule, and at the end of a
pass that is due, one exchange settles the whole model's refits.

After `join()`, some ranks no longer run passes. Each then refits alone, just before DDP broadcasts
the buffers of one of them.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from nuq_observers import qat
from nuq_observers._support import ranks
from nuq_observers._support.pickling import pickled
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.fit.schedule import is_due
from nuq_observers.model import products
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.passes import has_training_layer
from nuq_observers.observers import teams
from nuq_observers.observers.activations import differ_in_units
from nuq_observers.observers.base import quantizer_of
from nuq_observers.observers.quantizer import Quantizer

_SCHEDULE = "_nuq_schedule"


@pickled
@dataclasses.dataclass
class _Schedule:
    modules: list[qat.FakeQuantize]
    switches: list[Any] | None = None  # Those of the last pass.
    exchanges: bool = False

    @property
    def quantizers(self) -> list[Quantizer]:
        return [quantizer_of(module.activation_post_process) for module in self.modules]


def attach(ddp: Any, model: Any) -> None:
    """DDP's constructor calls this, before it broadcasts the parameters and buffers."""
    products.close(model)
    modules = [module for module in model.modules() if isinstance(module, qat.FakeQuantize)]
    if not modules:
        return
    vars(ddp)[_SCHEDULE] = schedule = _Schedule(modules)
    with _among_replicas(ddp, model):
        _follow_first_rank(schedule)
    ddp.register_forward_pre_hook(_before)
    ddp.register_forward_hook(_after)


def share_packed_once(ddp: Any, model: Any) -> None:
    """Codes never change, so DDP need not broadcast them before each step."""
    named = model.named_modules(remove_duplicate=False)
    owners = {name: module for name, module in named if isinstance(module, PackedWeight)}
    for name, weight in owners.items():
        ddp.parameters_to_ignore.update(key for key, _ in weight.named_buffers(name))
    with _among_replicas(ddp, model) if owners else contextlib.nullcontext():
        for weight in dict.fromkeys(owners.values()):
            for buffer in weight.buffers():  # As bytes, since gloo has no float8.
                ranks.copy_from_first(buffer.view(-1).view(torch.uint8))


@pickled
def _before(ddp: nn.Module, args: Any) -> None:
    (torch.compiler.disable(_begin) if torch.compiler.is_compiling() else _begin)(ddp)


@pickled
def _after(ddp: nn.Module, args: Any, output: Any) -> None:
    finish = torch.compiler.disable(_finish) if torch.compiler.is_compiling() else _finish
    finish(ddp)


def _begin(ddp: Any) -> None:
    schedule: _Schedule = vars(ddp)[_SCHEDULE]
    schedule.exchanges, vars(ddp)[teams.PASS] = False, None
    with _among_replicas(ddp, ddp.module):
        if not ranks.are_several():
            return
        if not torch.is_grad_enabled():
            vars(ddp)[teams.PASS] = teams.Pass()
            return
        has_joined = ddp._join_config.enable and not ddp._join_config.throw_on_early_termination
        if has_joined:
            _refit_alone(ddp, schedule)
        elif schedule.switches is None:  # A checkpoint may have been loaded since the wrapping.
            _follow_first_rank(schedule)
    modes, quantizers = list(map(qat.mode_of, schedule.modules)), schedule.quantizers
    # The count is part of the stored state. Training without DDP has counted only steps.
    passes = quantizers[0].passes or min((q.steps for q in quantizers if q.steps), default=0)
    trains = any(mode.training for mode in modes) or has_training_layer(ddp.module)
    due = frozenset(m.refit_every for m in modes if trains and is_due(passes, m.refit_every))
    quantizers[0].passes = passes + trains
    switches = [mode[:3] for mode in modes]
    calibrates = any(
        mode.observing and not mode.training and not quantizer.stored.status.trained
        for mode, quantizer in zip(modes, quantizers, strict=True)
    )
    # A layer's first call needs a fit, and with unused parameters it can come in any pass.
    needed = due or calibrates or ddp.find_unused_parameters or switches != schedule.switches
    schedule.exchanges = bool(needed) and not has_joined and any(m.observing for m in modes)
    schedule.switches, vars(ddp)[teams.PASS] = switches, teams.Pass(True, due, has_joined)


def _finish(ddp: Any) -> None:
    schedule: _Schedule = vars(ddp)[_SCHEDULE]
    if schedule.exchanges:
        schedule.exchanges = False
        with _among_replicas(ddp, ddp.module), statistics_mode():
            _exchange(schedule.quantizers)


def _exchange(quantizers: list[Quantizer]) -> None:
    proposals = {i: q.proposal for i, q in enumerate(quantizers) if q.proposal is not None}
    for quantizer in quantizers:
        quantizer.proposal = None
    # Ranks that ran a layer on like inputs have the same fit of its weight, which need not travel.
    sent = {i: None if quantizers[i].spec.is_weight else p for i, p in proposals.items()}
    gathered = ranks.gather("the refits of a pass", sent)
    every = {
        i: [rank for rank, own in enumerate(gathered) if i in own]
        for i in sorted(set().union(*gathered))
    }
    are_alike = not any(
        differ_in_units([gathered[rank][i] for rank in senders])
        for i, senders in every.items()
        if not quantizers[i].spec.is_weight
    )
    for i, senders in every.items():
        if not quantizers[i].spec.is_weight:
            quantizers[i].settle([gathered[rank][i] for rank in senders])
        elif are_alike and len(senders) == len(gathered):
            quantizers[i].settle([proposals[i]])
        else:
            quantizers[i].settle([ranks.broadcast(_on_host(proposals.get(i)), senders[0])])


def _refit_alone(ddp: Any, schedule: _Schedule) -> None:
    if not ddp.broadcast_buffers and any(qat.mode_of(m).observing for m in schedule.modules):
        raise RuntimeError(
            "under join(), the ranks' levels stay equal only if DDP broadcasts its buffers. Turn "
            "that on, or apply torch.ao.quantization.disable_observer."
        )
    if not ddp.will_sync_module_buffers():
        return
    with statistics_mode():
        for quantizer in schedule.quantizers:
            proposal, quantizer.proposal = quantizer.proposal, None
            if proposal is not None:
                quantizer.settle([proposal])


def _follow_first_rank(schedule: _Schedule) -> None:
    """Gives each rank the fits, step counts and switches of the first. Statistics stay its own."""
    if not ranks.are_several():
        return
    own = [
        (qat.mode_of(module), q.role, (q.steps, q.passes), q.stored.buffers)
        for module, q in zip(schedule.modules, schedule.quantizers, strict=True)
    ]
    first = ranks.broadcast(_on_host(own), 0)
    for module, (mode, role, counts, buffers) in zip(schedule.modules, first, strict=True):
        qat.follow(module, mode, role, counts, buffers)


def _on_host(item: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, item)


@contextlib.contextmanager
def _among_replicas(ddp: Any, model: nn.Module) -> Iterator[None]:
    # NCCL sends objects through the current device.
    device = next(model.parameters()).device
    gpu = device if device.type == "cuda" else -1
    with ranks.by_default(ddp.process_group), torch.cuda.device(gpu):
        yield
