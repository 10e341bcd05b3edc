"""What `from_pretrained` takes as its `quantization_config`."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from nuq_observers.flows import config
from nuq_observers.nn.kinds import experts
from nuq_observers.observers.fitted import OptimalObserver

METHOD = "nuq_observers"


@register_quantization_config(METHOD)
class NuqConfig(QuantizationConfigMixin):
    """For ``from_pretrained(name, quantization_config=...)``: optimal levels for each layer.

    Args:
        bits, group_size: None for `group_size` is a scale for each output channel.
        skip: names and globs of modules that stay float. The output embedding and the routers of
            a mixture of experts always do.
        calibration: batches, as from `text_batches`, for a far better model. They are not saved.
    """

    calibration: Iterable[Any] | None = None

    def __init__(
        self,
        bits: int = 4,
        group_size: int | None = 64,
        skip: Sequence[str] = (),
        *,
        quant_method: str = METHOD,
        calibration: Iterable[Any] | None = None,
    ) -> None:
        if isinstance(calibration, str):
            raise TypeError("calibration takes batches: make them with nuq.hf.text_batches")
        self.quant_method: Any = quant_method
        self.bits, self.group_size, self.calibration = bits, group_size, calibration
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        qconfig_of(self)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy({key: v for key, v in vars(self).items() if key != "calibration"})

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "NuqConfig":
        # transformers copies its configuration, and a generator cannot be copied.
        twin = copy.copy(self)
        twin.skip = list(self.skip)
        return twin


def qconfig_of(options: NuqConfig) -> Any:
    axis = 0 if options.group_size is None else None
    return config.qconfig(
        OptimalObserver.with_args(bits=options.bits, axis=axis, group_size=options.group_size)
    )


def float_layers(options: NuqConfig, model: Any) -> list[str]:
    head = model.get_output_embeddings()
    heads = [name for name, module in model.named_modules() if module is head]
    return options.skip + heads + experts.routers(model)


def without_data(options: NuqConfig) -> NuqConfig:
    return NuqConfig(options.bits, options.group_size, options.skip)
