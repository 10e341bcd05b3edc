"""How far one model's output is from another's, and the curvature of that distance.

The metric "kl" takes an output's last dimension for logits, and "mse" takes it as it is. None is
"kl" for an output with `logits` of several classes or tokens, and otherwise "mse".
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from nuq_observers._support import memory

METRICS = None, "kl", "mse"
_SLAB = 2**19  # Logits that stay in a CPU's cache.


class NoGradientError(ValueError):
    pass


def failed_backward(error: RuntimeError) -> NoGradientError:
    memory.check_not_exhausted(error, "the backward pass")
    return NoGradientError(f"the backward pass failed: {error}")


def compared(output: Any, metric: str | None) -> tuple[list[Tensor], bool]:
    """The tensors that count, and whether they are logits."""
    logits = getattr(output, "logits", None)
    leaves = pytree.tree_leaves(output if logits is None else logits)
    floats = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    has_classes = all(leaf.shape[-1:] > (1,) for leaf in floats)
    if metric == "kl" and not has_classes:
        raise ValueError('"kl" needs several logits in the last dimension: use "mse"')
    # An image of logits has its classes elsewhere.
    are_logits = logits is not None and has_classes and all(leaf.dim() < 4 for leaf in floats)
    return floats, metric == "kl" or (metric is None and are_logits)


def differentiable(output: Any, metric: str | None) -> tuple[list[Tensor], bool]:
    leaves, as_logits = compared(output, metric)
    if not (leaves := [leaf for leaf in leaves if leaf.requires_grad]):
        raise NoGradientError("the model's output does not depend differentiably on its weights")
    return leaves, as_logits


def probe(output: Tensor, as_logits: bool, generator: torch.Generator) -> Tensor:
    """A random direction whose covariance is the curvature of the metric.

    For logits, that is the covariance of the gradient under labels that the model samples itself.
    """
    if not as_logits:
        return _signs(output.shape, generator, output.device).to(output.dtype)
    if output.numel() <= _SLAB:
        return _for_logits(output, _signs(output.shape, generator, output.device))
    # Products of two signs are uncorrelated too, and far fewer have to be drawn.
    rows, side = output.reshape(-1, output.shape[-1]), math.isqrt(output.shape[-1] - 1) + 1
    factors = _signs((len(rows), 2, side), generator, output.device).float()
    result, step = (
        torch.empty_like(rows),
        max(_SLAB // rows.shape[1], 1) if rows.is_cpu else len(rows),
    )
    for own, logits, two in zip(*(x.split(step) for x in (result, rows, factors)), strict=True):
        signs = (two[:, 0, :, None] * two[:, 1, None]).flatten(1)[:, : rows.shape[1]]
        own.copy_(_for_logits(logits, signs))
    return result.view(output.shape)


def _signs(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    signs = torch.randint(2, shape, generator=generator, dtype=torch.int8, device=generator.device)
    return signs.mul_(2).sub_(1).to(device)


def _for_logits(logits: Tensor, signs: Tensor) -> Tensor:
    shares = logits.float().softmax(-1)
    noise = shares.sqrt().mul_(signs)
    return noise.addcmul_(shares, noise.sum(-1, keepdim=True), value=-1).to(logits.dtype)


def distance(actual: Any, expected: Any, metric: str | None) -> Tensor:
    """The mean KL divergence from `expected` of each row of logits, or the mean squared error."""
    (ours, as_logits), (theirs, _) = compared(actual, metric), compared(expected, metric)
    if (shapes := [tuple(x.shape) for x in ours]) != (wanted := [tuple(x.shape) for x in theirs]):
        raise ValueError(
            f"the teacher does not match: its outputs have the shapes {wanted}, and the model's "
            f"{shapes}"
        )
    total, count = torch.zeros((), device="cpu"), 0
    for own, other in zip(ours, theirs, strict=True):
        own, other = own.float(), other.to(own.device, torch.float32)
        if as_logits:
            # A mask of minus infinity has a share of zero, which must not make NaN.
            own, other = (x.log_softmax(-1).clamp(min=-1e30) for x in (own, other))
            total, count = total + (other.exp() * (other - own)).sum(), count + own[..., 0].numel()
        else:
            total, count = total + (own - other).square().sum(), count + own.numel()
    return total / max(count, 1)
