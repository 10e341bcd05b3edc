"""A module whose buffers keep their precision, and are checked as they load."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def keeping_dtype(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The function that `Module.to` or `.half()` applies, without its change of dtype."""

    def move(tensor: Tensor) -> Tensor:
        moved = fn(tensor)
        return moved if moved.dtype is tensor.dtype else tensor.to(moved.device)

    return move


class ExactBuffers(nn.Module):
    """`.half()` and its kin change only `dtype`. Moves between devices work as usual."""

    dtype = torch.float32

    def _check(self, buffers: dict[str, Tensor]) -> None:
        """Raises ValueError or TypeError unless `buffers` can replace this module's own."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ExactBuffers":
        self.dtype = fn(next(self.buffers()).new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(keeping_dtype(fn), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        own = dict(self.named_buffers())
        if all(prefix + name in state_dict for name in own):
            incoming = {name: state_dict[prefix + name] for name in own}
            try:
                self._check(incoming)
            except (TypeError, ValueError) as error:
                raise RuntimeError(f"cannot load {prefix.rstrip('.')}: {error}") from error
            # A fitted table's length depends on the data, so the buffers take the incoming form.
            for name, buffer in own.items():
                setattr(self, name, torch.empty_like(incoming[name], device=buffer.device))
        super()._load_from_state_dict(state_dict, prefix, *args)
