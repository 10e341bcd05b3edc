"""Trains what may move in a converted model, or in a part of one, towards a teacher."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers._support import memory, ranks
from nuq_observers.calibrate import tunables
from nuq_observers.model.batches import Numbered, run_batch
from nuq_observers.model.watchers import LiveBytes
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import ActivationQuantizer, PackedLayer, members
from nuq_observers.nn.buffers import ExactBuffers
from nuq_observers.nn.names import join
from nuq_observers.nn.packed import all_packed_weights, packed_weights, unpack_layer
from nuq_observers.nn.replicas import copy_sharing

Loss = Callable[[Any, Any], Tensor]
_RATE = 3e-3  # At 2 bits. Errors fall with the width, and so does the rate.
HELD_OUT_EVERY, _MOST_HELD_OUT = 8, 8
_CHECKS = 4
_DIVERGED = 100  # Times the loss at the start.


def train(
    model: nn.Module, lessons: "Lessons", steps: int, progress: bool, is_block: bool = False
) -> bool:
    """Leaves `model` in the state that was best on the held-out batches. Returns if that is new.

    A block has few weights for its data, so it trains the codes of all that are narrow.
    """
    steps = max(ranks.gather("steps", steps))
    first = best = lessons.held_out_loss(model)
    if not math.isfinite(first):
        raise ValueError(f"the loss of the quantized model is {first} before any step")
    student, kept = _Student(model, lessons.teacher, is_block), snapshot(model)
    with tqdm(total=steps, desc="Distilling", unit="step", disable=not progress) as bar:
        for number, batch in enumerate(lessons.shuffled(steps), 1):
            loss = student.learn(lessons, batch, _schedule(number, steps))
            if math.isfinite(loss) and number * _CHECKS % steps < _CHECKS:
                student.store()
                if (loss := lessons.held_out_loss(model)) < best:
                    best, kept = loss, snapshot(model)
                elif loss > first:
                    student.give_up_codes()
            has_exploded = number == steps and loss > first + _DIVERGED * abs(first) > 0
            if has_exploded or not math.isfinite(loss):
                raise RuntimeError(
                    f"the loss diverged, to {loss:g} at step {number}. Check the batches and the "
                    "loss for values that are not finite, and prefer bfloat16 to float16."
                )
            # A narrow terminal cuts the line's end.
            bar.set_postfix({"memory": student.memory, "held_out": best, "at_start": first}, False)
            bar.update()
    restore(model, kept)
    return best < first


def split(batches: list[Numbered]) -> tuple[list[Numbered], list[Numbered]]:
    """Those to train on, and those to hold out. A single batch has to serve as both."""
    numbers = sorted({number for number, _ in batches})
    count = min(math.ceil(len(numbers) / HELD_OUT_EVERY), _MOST_HELD_OUT)
    held = {numbers[(index + 1) * len(numbers) // count - 1] for index in range(count)}
    held_out = [batch for batch in batches if batch[0] in held]
    return [batch for batch in batches if batch[0] not in held] or held_out, held_out


class Lessons:
    """The teacher, the batches, and the loss between a model and the teacher on one of them."""

    def __init__(self, teacher: Workspace, batches: list[Numbered], loss: Loss) -> None:
        self.teacher, self.compare = teacher, loss
        self.training, self.held_out = split(batches)

    def shuffled(self, steps: int) -> Iterator[Numbered]:
        generator, count = torch.Generator().manual_seed(0), len(self.training)
        for done in range(0, steps, count):
            order = torch.randperm(count, generator=generator, device="cpu")
            yield from (self.training[index] for index in order[: steps - done])

    def expected(self, batch: Numbered) -> Any:
        try:
            with torch.no_grad():
                return self.teacher.run(self.teacher.model, batch)
        except ValueError as error:
            raise ValueError(f"the teacher does not match: {error}") from error

    def loss(self, output: Any, batch: Numbered) -> Tensor:
        loss = self.compare(output, self.expected(batch))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(f"loss must return a tensor of one element, got {loss!r}")
        return loss

    def held_out_loss(self, model: nn.Module) -> float:
        space = Workspace(model)
        losses = [float(self.loss(space.run(space.model, b), b)) for b in self.held_out]
        return _mean_of_ranks(sum(losses) / len(losses))


class _Student:
    """A float copy of a converted model, whose tensors follow the tunables.

    Attributes:
        memory: what it and its optimizer hold, and the activations of its first batch.
    """

    def __init__(self, converted: nn.Module, teacher: Workspace, is_block: bool) -> None:
        self.is_block, weights = is_block, all_packed_weights(converted)
        self.space = Workspace(copy_sharing(converted, [*weights, *converted.parameters()]))
        self.bytes = sum(
            (9 + 12 * tunables.moves_codes(weight, is_block)) * weight.matrix.shape.numel()
            for weight in weights
        )
        if self.bytes > (free := memory.default_budget(self.space.device)):
            raise ValueError(
                f"distill needs {memory.gib(self.bytes)} beside the models and their activations, "
                f"and {memory.gib(free)} is free"
            )
        self.memory, self.tunables = "", list(self._unpack(converted, teacher))
        self.rate = _RATE * 2 ** (
            (2 - min((weight.matrix.bits for weight in weights), default=4)) / 2
        )
        self.optimizers = [
            torch.optim.Adam(
                [{"params": [p], "share": rate} for p, rate in each.rates().items()],
                betas=(0.9, 0.98),
                eps=1e-12,
                fused=True,
            )
            for each in self.tunables
        ]

    def _unpack(self, converted: nn.Module, teacher: Workspace) -> Iterator[tunables.Tunable]:
        model, leaves, rounded = self.space.model, {}, dict[str, tunables.Weight]()
        floats = dict(teacher.model.named_parameters(remove_duplicate=False))
        # A cast through `.data`, as PEFT makes, has passed the packed weights by.
        dtypes = {p.dtype for p in converted.parameters() if p.is_floating_point()}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        for leaf, stored in zip(model.parameters(), converted.parameters(), strict=True):
            if leaf.is_floating_point() and leaf.numel() == max(leaf.shape, default=1):
                leaf.data = leaf.data.clone()
                yield tunables.Vector(leaf, stored)
        for name, module in list(model.named_modules()):
            source: Any = converted.get_submodule(name)
            if isinstance(module, ActivationQuantizer) and module.scale is not None:
                path, _, child = name.rpartition(".")
                owner = model.get_submodule(path)
                tuned = tunables.Activation(source, owner, rounded.get(path), self.is_block)
                members.children(owner)[child] = tuned
                yield tuned
            if not isinstance(module, PackedLayer):
                continue
            for key, weight in (own := packed_weights(source)).items():
                if weight not in leaves:
                    leaves[weight] = leaf = nn.Parameter(weight.dequantize(dtype))
                    original, zeros = floats.get(join(name, key)), None
                    if original is not None and original.shape == leaf.shape:
                        zeros = (teacher.weights.fetch(original, leaf.device) == 0) & (leaf == 0)
                        zeros = weight.view.to_matrix(zeros) if zeros.any() else None
                    rounded[name] = tunables.Weight(leaf, weight, zeros, self.is_block)
                    yield rounded[name]
            unpack_layer(module, {key: leaves[weight] for key, weight in own.items()})

    def learn(self, lessons: Lessons, batch: Numbered, schedule: float) -> float:
        with self.space.differentiating():
            with contextlib.nullcontext() if self.memory else LiveBytes() as live:
                loss = lessons.loss(run_batch(self.space.model, *batch, self.space.device), batch)
            if live is not None:
                self.memory = memory.gib(self.bytes + live.peak)
            if not loss.requires_grad:
                raise ValueError("the loss does not depend differentiably on the model's output")
            loss.backward()
            mean = _mean_of_ranks(float(loss.detach()))
            torch.clear_autocast_cache()  # It holds casts of the leaves, which now change.
            # One at a time, so that only one weight's intermediate tensors exist.
            for each, optimizer in zip(self.tunables, self.optimizers, strict=True):
                with torch.autocast(next(each.parameters()).device.type, enabled=False):
                    if each.take_gradients() and math.isfinite(mean):
                        for group in optimizer.param_groups:
                            group["lr"] = self.rate * schedule * group["share"]
                        optimizer.step()
                        each.refresh()
                    optimizer.zero_grad()
        return mean

    def store(self) -> None:
        for each in self.tunables:
            each.store()

    def give_up_codes(self) -> None:
        for each in self.tunables:
            if isinstance(each, tunables.Weight) and each.latent is not None:
                each.give_up_codes()


def _mean_of_ranks(loss: float) -> float:
    return sum(losses := ranks.gather("the loss", loss)) / len(losses)


def _schedule(number: int, steps: int) -> float:
    """It rises over the first tenth, and then falls towards zero."""
    return min(10 * number / steps, (steps + 1 - number) / (0.9 * steps), 1)


def tensors(model: nn.Module) -> dict[str, Tensor]:
    """All that a tunable may change."""
    vectors = {n: p for n, p in model.named_parameters() if p.numel() == max(p.shape, default=1)}
    owners = (m for m in model.named_modules() if isinstance(m[1], ExactBuffers))
    return vectors | {key: t for name, m in owners for key, t in m.named_buffers(name)}


def restore(model: nn.Module, state: dict[str, Tensor]) -> None:
    for name, tensor in tensors(model).items():
        tensor.copy_(state[name])


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors(model).items()}
