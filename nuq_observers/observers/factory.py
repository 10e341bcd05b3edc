"""How our modules present themselves to torch.ao's flows."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from nuq_observers._support import ao, checks
from nuq_observers._support.pickling import pickled


@pickled
class Factory:
    """A class with some of its arguments. Unlike torch's, it pickles, compares and has a name."""

    def __init__(self, target: Any, **arguments: Any) -> None:
        self.target, self.arguments = target, arguments
        self.__name__ = target.__name__
        self()  # A bad argument fails here, where it was written.

    def __call__(self, *args: Any, **arguments: Any) -> Any:
        return self.target(*args, **{**self.arguments, **arguments})

    def with_args(self, **arguments: Any) -> "Factory":
        return Factory(self.target, **{**self.arguments, **arguments})

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Factory)
            and self.target == other.target
            and self.arguments.keys() == other.arguments.keys()
            and all(_same(value, other.arguments[key]) for key, value in self.arguments.items())
        )

    def __hash__(self) -> int:
        return hash((self.target, frozenset(self.arguments)))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{self.__name__}.with_args({arguments})"


@pickled
class ByWeight:
    """In a QConfig, a factory for each of a layer's weights. Called, it stands for the first."""

    def __init__(self, factories: dict[str, Any]) -> None:
        self.factories = factories

    def __call__(self) -> Any:
        return next(iter(self.factories.values()))()


def for_weight(constructor: Any, key: str) -> Any:
    return constructor.factories[key] if isinstance(constructor, ByWeight) else constructor


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, str) != isinstance(b, str):  # A format's name, against a table.
        return False
    if isinstance(a, Tensor) or isinstance(b, Tensor) or hasattr(a, "__array__"):
        return torch.equal(torch.as_tensor(a).cpu(), torch.as_tensor(b).cpu())
    return bool(a == b)


def from_torchs_options(options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with those of torch's FakeQuantize and observers turned into ours."""
    options, ours = dict(options), dict[str, Any]()
    low, high = options.pop("quant_min", None), options.pop("quant_max", None)
    halved = bool(options.pop("reduce_range", False))
    if (low is None) != (high is None) or (halved and low is None):
        raise ValueError("quant_min and quant_max go together, and reduce_range needs both")
    if low is not None:
        low = checks.integer("quant_min", low)
        ours["bits"] = (checks.integer("quant_max", high, low + 1) - low).bit_length() - halved
        if low < 0:  # From zero up, torch's zero point still serves negative values.
            ours["signed"] = True
    scheme, axis = options.pop("qscheme", None), options.pop("ch_axis", None)
    if "per_channel" in str(scheme) or (scheme is None and axis is not None):
        ours["axis"] = options.get("axis", 0) if axis is None else axis
    if (momentum := options.pop("averaging_constant", None)) is not None:
        ours["momentum"] = momentum
    if options.pop("is_dynamic", False):
        raise ValueError(
            "is_dynamic is not supported: an activation's groups get scales on each call"
        )
    options.pop("eps", None)  # A scale of zero needs no floor here.
    for name, value in ours.items():
        if options.get(name) not in (None, value):
            raise ValueError(f"torch's options mean {name}={value}, and {name} is {options[name]}")
    return options | ours


class StockFlowMember:
    """What observers and FakeQuantize share towards torch.ao."""

    # Without a scheme, torch's reference conversion would not even ask for calculate_qparams.
    qscheme = torch.per_tensor_affine

    @classmethod
    def with_args(cls, **arguments: Any) -> Any:
        """A factory for a QConfig. The arguments are checked at once."""
        return Factory(cls, **arguments)

    @classmethod
    def with_callable_args(cls, **arguments: Any) -> NoReturn:
        # Torch catches this. Otherwise it injects a closure that stops the model from pickling.
        raise AttributeError(f"{cls.__name__} has no with_callable_args: use with_args")

    def calculate_qparams(self, *args: Any, **kwargs: Any) -> Any:
        """Refuses: torch.ao would take the answer for a uniform grid, and produce int8."""
        raise RuntimeError(
            f"{type(self).__name__} has no scale and zero point for torch.ao's convert to use. "
            "Call nuq.convert (nuq_observers.convert) on the prepared model, or "
            "calculate_levels() for the levels themselves."
        )


@pickled
class FloatObserver(StockFlowMember, ao.PlaceholderObserver):
    """Stands where a QConfig has None, which the stock flows cannot take.

    It has the tag of a real observer. With float32, prepare_fx would observe nothing at all, and
    convert_fx would return a float model in silence.
    """

    def __init__(
        self, role: str = "activation", factory_kwargs: dict[str, Any] | None = None
    ) -> None:
        super().__init__(dtype=ao.WEIGHT_TAG if role == "weight" else ao.ACTIVATION_TAG)
