"""What `from_pretrained` takes as its `quantization_config`."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from nuq_observers._support import checks, pickling
from nuq_observers.adapters.hf.sampling import can_write, sample_batches
from nuq_observers.calibrate.recipe import NAMES, Recipe
from nuq_observers.model import config
from nuq_observers.model.rules import Rules
from nuq_observers.nn.kinds import experts
from nuq_observers.observers.fitted import OptimalObserver

METHOD = "nuq_observers"
SAMPLED = "sampled"
_UNSAVED = "calibration", "recipe"


@register_quantization_config(METHOD)
class NuqConfig(QuantizationConfigMixin):
    """For ``from_pretrained(name, quantization_config=...)``. Each layer gets optimal levels.

    Args:
        bits: the width of a code, from 1 to 8.
        group_size: how many weights share a scale. None gives each output channel one scale.
        skip: names and globs of modules that stay float. The head, the routers of a mixture of
            experts, and layers whose weights the checkpoint lacks always do.
        quant_method: the name by which transformers finds this class in a saved folder. Leave it as
            it is.
        calibration: batches, as from `text_batches`, or "sampled" for those of `sample_batches`.
            They turn on GPTQ, which gives a far better model. They are not saved.
        recipe: "best" is as for `quantize_model`. Without `calibration` it samples text, if the
            model can generate any.
        column_scales: gives each input column of a Linear a 16-bit scale too. The best recipe
            always does.
    """

    calibration: Iterable[Any] | None = None
    recipe: str | None = None
    column_scales: bool = False  # For the pickles of releases that had none.

    def __init__(
        self,
        bits: int = 4,
        group_size: int | None = 64,
        skip: Sequence[str] = (),
        *,
        quant_method: str = METHOD,
        calibration: Iterable[Any] | None = None,
        recipe: str | None = None,
        column_scales: bool = True,
    ) -> None:
        if isinstance(calibration, str) and calibration != SAMPLED:
            raise TypeError(
                'calibration takes batches or "sampled": make them with nuq.hf.text_batches'
            )
        checks.one_of("recipe", recipe, NAMES)
        self.recipe, self.column_scales = recipe, checks.flag("column_scales", column_scales)
        self.quant_method: Any = quant_method
        self.bits, self.group_size, self.calibration = bits, group_size, calibration
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        qconfig_of(self)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """One that does not mention column scales was stored without them."""
        return super().from_dict({"column_scales": False, **config_dict}, *args, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy({key: v for key, v in vars(self).items() if key not in _UNSAVED})

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "NuqConfig":
        # transformers copies its configuration, and a generator cannot be copied.
        twin = copy.copy(self)
        twin.skip = list(self.skip)
        return twin


pickling.publish(f"{pickling.PACKAGE}.hf", NuqConfig)


def qconfig_of(options: NuqConfig) -> Any:
    axis = 0 if options.group_size is None else None
    return config.qconfig(
        OptimalObserver.with_args(bits=options.bits, axis=axis, group_size=options.group_size)
    )


def rules_of(options: Any, model: Any, qconfig: Any = None) -> Rules:
    """From a `NuqConfig`, whose observers `qconfig` may replace, or from a QConfig or a mapping."""
    if not isinstance(options, NuqConfig):
        return Rules.of(options)
    heads = _heads(model)
    if not (heads or model.can_generate() or model.base_model is model):
        # PEFT trains a classifier's head in full.
        heads = [name for name, child in model.named_children() if child is not model.base_model]
    return Rules.of(qconfig or qconfig_of(options), options.skip + heads + experts.routers(model))


def as_in_job_version_1(options: Any, model: Any) -> Any:
    """What `options` meant to release 0.2: no column scales, and a packed classifier's head."""
    if not isinstance(options, NuqConfig):
        return options
    return Rules.of(qconfig_of(options), options.skip + _heads(model) + experts.routers(model))


def _heads(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return [name for name, module in model.named_modules() if module is head]


def needs_sampling(model: Any, calibration: Any, name: str | None) -> bool:
    is_asked = isinstance(calibration, str) and calibration == SAMPLED
    return is_asked or (calibration is None and name == "best" and can_write(model))


def resolve(
    model: Any,
    calibration: Any,
    name: str | None,
    device: Any = None,
    progress: bool = True,
    **steps: Any,
) -> tuple[Recipe, Any]:
    """The recipe and its batches. The best one samples text, if it has none and the model can."""
    samples = needs_sampling(model, calibration, name)
    has_data = samples or calibration is not None
    recipe = Recipe.resolve(name, has_data=has_data, **steps)
    if samples:
        calibration = sample_batches(model, progress=progress, device=device)
    return recipe, calibration
