"""Argument checks, shared so that the same mistake gets the same message everywhere."""

import contextlib
import math
import numbers
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu, torch.float8_e4m3fn)
ROUNDINGS = ("nearest", "stochastic")
MAX_BITS = 8


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    whole = type(value) is int or (isinstance(value, numbers.Integral) and type(value) is not bool)
    if whole and (low is None or value >= low) and (high is None or value <= high):
        return int(value)
    span = (
        "" if low is None else f" of at least {low}" if high is None else f" from {low} to {high}"
    )
    raise (ValueError if whole else TypeError)(f"{name} must be an integer{span}, got {value!r}")


def bits(value: Any) -> int:
    return integer("bits", value, 1, MAX_BITS)


def mant_bits(name: str, value: Any) -> int:
    return integer(name, value, 1, 23)


def positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in (allowed if isinstance(allowed, tuple) else tuple(allowed)):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def flag(name: str, value: Any) -> bool:
    one_of(name, value, (True, False))
    return bool(value)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def share(name: str, value: Any, whole: bool = True) -> float:
    """A number above 0 and below 1. With `whole`, it may be 1."""
    if not is_number(value) or not 0 < value <= 1 or (value == 1 and not whole):
        limit = "at most 1" if whole else "below 1"
        raise ValueError(f"{name} must be a number above 0 and {limit}, got {value!r}")
    return float(value)


def version(found: Any, newest: int) -> None:
    if integer("the format version", found, 1) > newest:
        raise ValueError(
            f"its format version is {found}, and this release reads up to {newest}: "
            "upgrade nuq_observers"
        )


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Whatever goes wrong in reading stored state becomes a ValueError that says so."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"cannot load {what}: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"cannot load {what}: {error}") from None


def module(name: str, value: Any) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(value).__name__}")


def float_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {kind}")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")


def readable(name: str, value: Any) -> None:
    """A float tensor whose memory holds its values, as a DTensor's or a meta tensor's does not."""
    float_tensor(name, value)
    if value.is_meta or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"cannot read the values of a {type(value).__name__} on {value.device}")


def table_shape(levels: Any) -> Tensor:
    """Returns `levels` as a float32 tensor, without looking at its values."""
    if not isinstance(levels, Tensor):
        try:
            levels = torch.tensor(levels, dtype=torch.float32, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"levels must be a tensor or numbers, got {levels!r}") from None
    if levels.dtype.is_complex:
        raise TypeError(f"levels must be real, got {levels.dtype}")
    table_size(levels.shape)
    return levels if levels.dtype is torch.float32 else levels.float()


def table_size(shape: tuple[int, ...]) -> None:
    if len(shape) not in (1, 2) or not 2 <= shape[-1] <= 2**MAX_BITS:
        raise ValueError(
            f"levels must have the shape (K,) or (C, K) with K from 2 to {2**MAX_BITS}, "
            f"got {tuple(shape)}"
        )


def table_values(levels: Tensor) -> None:
    finite = levels.isfinite()
    if not finite.all():
        raise ValueError(f"levels must be finite, got {levels[~finite][0].item()}")
    lower, upper = levels[..., :-1], levels[..., 1:]
    wrong = lower >= upper
    if wrong.any():
        raise ValueError(
            "levels must be sorted and distinct in float32, "
            f"got {lower[wrong][0].item():g} before {upper[wrong][0].item():g}"
        )


def table(levels: Any) -> Tensor:
    levels = table_shape(levels)
    table_values(levels)
    return levels


def device(name: Any) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"cannot work on device={name!r}: {reason}") from error


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: Any) -> torch.dtype:
    one_of("dtype", name, tuple(map(dtype_name, SCALE_DTYPES)))
    return getattr(torch, name)
