"""Lets any optimizer take its own step, and then rounds the weights."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers.bfp.weights import OPTIONS, WeightFormat, refuse_misspelt
from nuq_observers.bfp.wide import WideCopy

STATE_VERSION = 1
_OWN, _WIDE = "rounding_state", "wide_copy"


class RoundedOptimizer(Optimizer):
    """Wraps any optimizer, and rounds each parameter after a step has moved it.

    A parameter group may override every option except `seed`.

    Args:
        optimizer: a plain torch optimizer.
        mant_bits: the mantissa's width in block floating point, as for `quantize`.
        weight_mant_bits: the width of each parameter's master copy. The copy takes the steps, and
            the parameter is its rounding. None keeps no copy.
        tile: the side of a block, as for `quantize`.
        rounding: "stochastic" or "nearest".
        num_format: "fp32" turns all rounding off.
        levels: a table to keep the weights on, in place of `mant_bits`. A weight is then seen as
            the matrix (dimension 0, the rest).
        scale: a fixed scale for `levels`. None computes one that clips nothing.
        axis: with `levels`, as for `fake_quantize`.
        group_size: with `levels`, as for `fake_quantize`.
        seed: that of stochastic rounding. Torch's own seed is ignored, so that replicas stay equal.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mant_bits: int | None = None,
        *,
        weight_mant_bits: int | None = 23,
        tile: int = 0,
        rounding: str = "stochastic",
        num_format: str = "bfp",
        levels: Tensor | None = None,
        scale: float | None = None,
        axis: int | None = None,
        group_size: int | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, RoundedOptimizer):
            raise TypeError(f"optimizer must be a plain torch optimizer, got {type(optimizer)}")
        if clash := sorted(optimizer.defaults.keys() & set(OPTIONS)):
            raise ValueError(f"{type(optimizer).__name__} has an option {clash[0]!r} of its own")
        given = mant_bits, weight_mant_bits, tile, rounding, num_format, levels, scale, axis
        options = dict(zip(OPTIONS, (*given, group_size), strict=True))
        self._seed, self._steps = checks.integer("seed", seed), 0
        groups = optimizer.param_groups
        completed = [_completed(group, optimizer.defaults, options) for group in groups]
        for group, own in zip(groups, completed, strict=True):
            group.update(own)
        self.optimizer, self._options = optimizer, options
        self._wide: dict[Tensor, WideCopy] = {}
        self._accepted_sparse: set[int] = set()
        self.__setstate__({})  # Sets up torch's hooks, as its constructor would.

    # The wrapped optimizer holds these, and replaces them when it loads.

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults | self._options

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        try:
            group = self.param_groups[-1]
            group.update(_completed(group, self.optimizer.defaults, self._options))
        except Exception:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        formats = [WeightFormat.of(group) for group in self.param_groups]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            work = self._work(formats)
            with self._undone_if_refused(), self._on_wide_copies() as others:
                again = () if closure is None else (self._repeating(closure, loss, work, others),)
                result = self.optimizer.step(*again)
            for parameter, weight_format, (wide_seed, seed) in work:
                if (wide := self._wide.get(parameter)) is None:
                    weight_format.round_into(parameter, parameter, seed)
                else:
                    weight_format.round_wide(wide.values, wide_seed)
                    wide.publish(weight_format, seed)
        self._steps += 1
        return result

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with ours inside it, where torch's checkpoint tools keep it."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        saved = self.optimizer.state_dict()
        for group in saved["param_groups"]:
            group[_OWN] = {"version": STATE_VERSION, "seed": self._seed, "steps": self._steps}
        for index, parameter in enumerate(self._all_parameters()):
            if (wide := self._wide.get(parameter)) is not None:
                saved["state"][index] = saved["state"].get(index, {}) | {_WIDE: wide.state()}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It also takes the state of the plain optimizer. An error changes nothing."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        with checks.loading("the optimizer's state"):
            saved = state_dict["param_groups"]
            found, sizes = ([len(g["params"]) for g in own] for own in (saved, self.param_groups))
            if found != sizes:
                raise ValueError(f"its groups have {found} parameters, and these {sizes}")
            groups = [
                {name: group[name] for name in OPTIONS} | other
                for group, other in zip(self.param_groups, saved, strict=True)
            ]
            for group in groups:
                own = group.pop(_OWN, {"version": 1, "seed": self._seed, "steps": 0})
                checks.version(own["version"], STATE_VERSION)
                seed, steps = (checks.integer(key, own[key]) for key in ("seed", "steps"))
                WeightFormat.of(group)
            state = {key: copy.copy(value) for key, value in state_dict["state"].items()}
            keys = (key for group in groups for key in group["params"])
            wide = {
                parameter: WideCopy.restored(parameter, state[key].pop(_WIDE))
                for key, parameter in zip(keys, self._all_parameters(), strict=True)
                if _WIDE in state.get(key, ())
            }
        # torch casts state to its parameter's dtype, and this state belongs to the wide copy.
        with _standing_in(self.optimizer, {p: own.values for p, own in wide.items()}):
            self.optimizer.load_state_dict(state_dict | {"state": state, "param_groups": groups})
        self._seed, self._steps, self._wide = seed, steps, wide
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("optimizer", "_options", "_seed", "_steps", "_wide")
        return {name: vars(self)[name] for name in kept} | {"_accepted_sparse": set()}

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _work(self, formats: list[WeightFormat]) -> list[tuple[Tensor, WeightFormat, Tensor]]:
        """The parameters to round, each with two seeds. Their wide copies are updated."""
        groups = zip(self.param_groups, formats, strict=True)
        pairs = [(parameter, own) for group, own in groups for parameter in group["params"]]
        generator = ops.keyed_generator("cpu", self._seed, self._steps)
        drawn = torch.randint(2**62, (len(pairs), 2), generator=generator, device="cpu")
        seeds, work = functools.cache(drawn.to), []
        for number, (parameter, weight_format) in enumerate(pairs):
            if not weight_format.has_wide_copy and parameter in self._wide:
                del self._wide[parameter]
                _cast(self.state.get(parameter, {}), parameter)
            if parameter.grad is None or not weight_format.rounds:
                continue
            weight_format.check(parameter)
            work.append((parameter, weight_format, seeds(parameter.device)[number]))
            if weight_format.has_wide_copy:
                if parameter not in self._wide:
                    self._wide[parameter] = WideCopy(parameter)
                    _cast(self.state.get(parameter, {}), self._wide[parameter].values)
                self._wide[parameter].adopt_changes()
        return work

    @contextlib.contextmanager
    def _on_wide_copies(self) -> Iterator[dict[Tensor, Tensor]]:
        """Yields what the wrapped optimizer steps in place of each parameter, with its gradient."""
        stand_ins = {parameter: wide.values for parameter, wide in self._wide.items()}
        for group in self.param_groups:
            # torch's foreach SGD then adds to the gradient in place.
            spoils = group.get("nesterov")
            for parameter in group["params"]:
                if spoils and parameter not in stand_ins:
                    stand_ins[parameter] = parameter.detach()
                if (other := stand_ins.get(parameter)) is not None and parameter.grad is not None:
                    other.grad = parameter.grad.to(other.dtype, copy=bool(spoils))
        try:
            with _standing_in(self.optimizer, stand_ins):
                yield stand_ins
        finally:
            for other in stand_ins.values():
                other.grad = None

    def _repeating(
        self, closure: Callable[[], Any], loss: Any, work: list[Any], others: dict[Tensor, Tensor]
    ) -> Callable[[], Any]:
        """A closure whose first call has already been made. L-BFGS makes more."""
        first = [loss]

        def again() -> Any:
            if first:
                return first.pop()
            with torch.no_grad():
                for parameter, weight_format, (_, seed) in work:
                    if parameter in self._wide:
                        self._wide[parameter].publish(weight_format, seed)
            with _standing_in(self.optimizer, {b: a for a, b in others.items()}):
                result = closure()
            for parameter, other in others.items():
                other.grad = None if parameter.grad is None else parameter.grad.to(other.dtype)
            return result

        return again

    @contextlib.contextmanager
    def _undone_if_refused(self) -> Iterator[None]:
        """torch refuses a sparse gradient only on reaching its group, when others have moved."""
        moving = [p for p in self._all_parameters() if p.grad is not None]
        sparse = {id(p) for p in moving if p.grad is not None and p.grad.is_sparse}
        if sparse <= self._accepted_sparse:
            yield
            return
        tensors = [*moving, *(wide.values for wide in self._wide.values())]
        values = [tensor.clone() for tensor in tensors]
        states = {parameter: copy.deepcopy(own) for parameter, own in self.state.items()}
        try:
            yield
        except Exception:
            for tensor, before in zip(tensors, values, strict=True):
                tensor.copy_(before)
            self.state.clear()
            self.state.update(states)
            raise
        self._accepted_sparse |= sparse


def _completed(
    group: dict[str, Any], known: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """The group's rounding options, checked."""
    refuse_misspelt(group, known | options)
    weight_format = WeightFormat.of(options | group)
    for parameter in group["params"]:
        weight_format.check(parameter)
    return vars(weight_format)


def _cast(state: dict[str, Any], like: Tensor) -> None:
    """Gives a parameter's moments the dtype of what now takes its steps."""
    for key, value in state.items():
        is_moment = isinstance(value, Tensor) and value.shape == like.shape and key != "step"
        if is_moment and value.is_floating_point():
            state[key] = value.to(like.dtype)


@contextlib.contextmanager
def _standing_in(optimizer: Optimizer, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """Lets other tensors take the places and the state of some parameters."""

    def replace(others: dict[Tensor, Tensor]) -> None:
        for group in optimizer.param_groups if others else ():
            group["params"][:] = [others.get(p, p) for p in group["params"]]
        for old, new in others.items():
            if old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)

    replace(stand_ins)
    try:
        yield
    finally:
        replace({new: old for old, new in stand_ins.items()})
