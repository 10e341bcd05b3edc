"""A quantizer's call with its gradients: in eager mode, under torch.compile, and for exporters."""

from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._support import torch_c
from nuq_observers._support.tracing import is_exporting, is_recomputing, is_tracing, is_transformed
from nuq_observers.formats import Granularity
from nuq_observers.observers import recomputation, tickets
from nuq_observers.observers.base import NonUniformObserverBase, quantizer_of, ticket_of
from nuq_observers.observers.fitter import lsq_count
from nuq_observers.observers.modes import NOTHING_LEARNED, Learned, Mode, Phase
from nuq_observers.observers.quantizer import Quantizer
from nuq_observers.observers.weights import WeightQuantizer
from nuq_observers.ops.registry import GRANULARITY, LIBRARY
from nuq_observers.ops.steps import step_results


def call(observer: NonUniformObserverBase, x: Tensor, mode: Mode, learned: Learned) -> Tensor:
    """Lets the quantizer see `x`, and rounds it. A weight comes as a matrix."""
    quantizer = quantizer_of(observer)
    stochastic = mode.training and mode.quantizing and quantizer.spec.stochastic
    seed = ops.draw_seed(x) if stochastic else None
    is_compiling = torch.compiler.is_compiling()
    if is_transformed() or (is_exporting() if is_compiling else is_tracing()):
        return _traced(quantizer, x, mode, learned, seed)
    if is_compiling:
        return _compiled(observer, x, mode, learned, seed)
    number = torch_c.next_node_number()
    needs_gradient = x.requires_grad or learned is not NOTHING_LEARNED
    if needs_gradient and mode.quantizing and torch.is_grad_enabled():
        out = _apply_step(x, *learned, (quantizer, mode, learned, seed))
    else:
        with torch.no_grad():
            result = quantizer.step(x, mode, learned, seed)
        out = x if result is None else result[0]
    if mode.quantizing and recomputation.may_be_repeated() and not is_recomputing():
        quantizer.calls.add(number, quantizer.stored.snapshot())
    return out


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, log_gain: Any, log_gaps: Any, others: Any) -> Tensor:
        quantizer, mode, learned, seed = others
        out, tables, scale = quantizer.step(x, mode, learned, seed)
        _save(ctx, quantizer.spec, quantizer.masks(learned), x, learned, (tables, scale, seed))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, gradient), None


# `Function.apply` first prepares for torch.func, which never gets here.
_apply_step = super(torch.autograd.Function, _Step).apply


def _save(ctx: Any, spec: Any, masks: bool, x: Tensor, learned: Learned, grid: Any) -> None:
    gain, gaps = (None if parameter is None else parameter.shape for parameter in learned)
    ctx.form = spec.granularity, spec.is_weight, masks, gain, gaps
    if masks or gaps is not None:
        ctx.save_for_backward(x, *grid)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    granularity, is_weight, masks, gain, gaps = ctx.form
    if not masks and gaps is None:
        return gradient, None, None
    x, *grid = ctx.saved_tensors
    gain_count = 0 if gain is None else gain.numel()
    wanted: Any = masks, gain_count, gaps is not None, lsq_count(x, is_weight)
    blocks: Any = *grid, granularity
    only_the_mask: Any = True, 0, False, 1
    with torch.no_grad():
        of_x, of_gain, of_gaps = ops.step_gradients(x, gradient, *blocks, *wanted)
    if masks and torch.is_grad_enabled():  # A second derivative needs the mask itself.
        passes = ops.step_gradients(x.detach(), torch.ones_like(x), *blocks, *only_the_mask)[0]
        of_x = gradient.where(passes > 0, 0)
    return (
        of_x if masks else gradient,
        None if gain is None else of_gain.view(gain),
        None if gaps is None else of_gaps.view(gaps),
    )


# Under torch.compile the whole call is one operator, in which the schedule runs on the host. The
# graph therefore depends on no step count. The ticket is declared as written to, so that the call
# is never dropped, repeated or reordered.


def _run_by_ticket(
    x: Tensor, ticket: Tensor, log_gain: Any, log_gaps: Any, seed: Any, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *switches, is_weight = others[:-3]
    quantizer = quantizer_of(tickets.holder(ticket), "weight" if is_weight else "activation")
    learned = NOTHING_LEARNED if log_gain is log_gaps else Learned(log_gain, log_gaps)
    with torch.no_grad():
        result = quantizer.step(x, Mode(*switches), learned, seed)
    return result or _results(x, ticket, log_gain, log_gaps, seed, *others)


def _results(x: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    quantizing, _, _, table, *cut = others[-6:]
    return step_results(x, table, Granularity(*cut), quantizing)


LIBRARY.define(
    "quantizer_step(Tensor x, Tensor(a!) ticket, Tensor? log_gain, Tensor? log_gaps, Tensor? seed, "
    "bool training, bool observing, bool quantizing, int? refit_every, bool is_weight, "
    f"SymInt[] table, {GRANULARITY}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)
LIBRARY.impl("quantizer_step", _run_by_ticket, "CompositeExplicitAutograd")
torch.library.register_fake("nuq::quantizer_step", _results, lib=LIBRARY)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, log_gain: Any, log_gaps: Any, out: Tensor, *others: Any
    ) -> Any:
        *grid, spec, masks = others
        _save(ctx, spec, masks, x, Learned(log_gain, log_gaps), grid)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, gradient), *[None] * 6


def _compiled(
    observer: NonUniformObserverBase, x: Tensor, mode: Mode, learned: Learned, seed: Tensor | None
) -> Tensor:
    quantizer = quantizer_of(observer)
    spec = quantizer.spec
    tables = [x.shape[spec.granularity.axis or 0]] if spec.per_channel_levels else []
    out, *grid = torch.ops.nuq.quantizer_step(
        *(x.detach(), ticket_of(observer), *(None if p is None else p.detach() for p in learned)),
        *(seed, *mode, spec.is_weight, [*tables, 2**spec.bits], *spec.granularity),
    )
    if not mode.quantizing:
        return x
    return _Attach.apply(x, *learned, out, *grid, seed, spec, quantizer.masks(learned))


def _traced(
    quantizer: Quantizer, x: Tensor, mode: Mode, learned: Learned, seed: Tensor | None
) -> Tensor:
    if quantizer.phase(mode, learned) in (Phase.CALIBRATING, Phase.TRAINING):
        raise RuntimeError(
            f"{quantizer.name} would record this batch, which an exporter, torch.func or "
            "forward-mode differentiation cannot follow. Train or calibrate it, and then apply "
            "torch.ao.quantization.disable_observer."
        )
    if not mode.quantizing:
        return x
    if not quantizer.is_ready:
        raise RuntimeError(
            f"{quantizer.name} has new statistics or averaged buffers, which a traced call cannot "
            "take in: run one batch in eval() first, or convert the model"
        )
    if isinstance(quantizer, WeightQuantizer) and not mode.training:
        x = quantizer.as_trained(x)
    grid = quantizer.traced_grid(x, mode, learned)
    return ops.round_onto(x, grid, seed, quantizer.masks(learned))
