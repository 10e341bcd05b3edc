"""The block type of each tensor in an output of `nuq quantize`."""

import argparse
import collections
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nuq_observers._support import checks
from nuq_observers.cli import paths
from nuq_observers.cli.arguments import UsageError
from nuq_observers.storage import files, loading
from nuq_observers.targets.gguf import budget, mixes
from nuq_observers.targets.gguf.blocks import TYPES

BY_SIZE = "a mix chosen for its size"
_WITHOUT_MIX = mixes.MIXES["q8_0"]
_VERSION = 1  # Of the file that keeps a choice.


class Types:
    """Those of a mix, or with `BY_SIZE` the narrowest until `choose` has run.

    Args:
        name: None, if only `--embedding` can give any.
        layers: all that may be packed between the embedding and the head.
        skip: modules that the file cannot hold packed.
        joined: groups of layers that share a tensor in the file.

    Attributes:
        inner: by the name of each weight of `layers`.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        name: str | None,
        model: Any,
        layers: Sequence[str],
        skip: Sequence[str],
        joined: Sequence[Sequence[str]],
    ) -> None:
        self.options, self.name, self.chosen_ends = options, name, dict[str, str]()
        self.mix = mixes.Mix(budget.CHOICES[0]) if name == BY_SIZE else mixes.MIXES.get(name or "")
        stay_float = options.embedding == "float" or not set(skip).isdisjoint(mixes.ends_of(model))
        self.packs_ends = bool(name or options.embedding) and not stay_float
        groups = {layer: tuple(group) for group in joined for layer in group}
        self.units = list(dict.fromkeys(groups.get(layer, (layer,)) for layer in layers))
        self.inner = mixes.types_of(self.mix, model, layers) if self.mix else {}
        if name in mixes.MIXES and (options.format or options.bits):
            _warn_if_narrow(model, name, self.inner)
        for names in ([f"{layer}.weight" for layer in group] for group in joined if self.mix):
            widest = max(map(self.inner.__getitem__, names), key=lambda own: TYPES[own].bits)
            self.inner |= dict.fromkeys(names, widest)

    def of_ends(self, model: Any) -> dict[str, str]:
        """Empty if they stay float. A checkpoint may have two where its configuration ties them."""
        if not self.packs_ends or self.chosen_ends:
            return self.chosen_ends
        both = self.options.embedding or (budget.CHOICES[0] if self.name == BY_SIZE else None)
        return mixes.types_of_ends(self.mix or _WITHOUT_MIX, model, both)

    def counts(self, model: Any) -> dict[str, int]:
        """How many tensors have each type. A tied one counts once."""
        types = self.inner | self.of_ends(model)
        each = {model.get_parameter(name): own for name, own in types.items()}
        return dict(collections.Counter(each.values()).most_common())

    def require_room(self, least: int) -> None:
        if self.options.size < least:
            raise UsageError(
                f"--size is {paths.megabytes(self.options.size)}, and the smallest file of this "
                f"model takes about {paths.megabytes(least)}"
            )

    def choose(self, model: Any, batches: Any, beside: int, kept: Path, resumes: bool) -> None:
        """Measurements need not repeat to the bit, so a run that `resumes` reads the `kept` choice.

        Args:
            beside: the bytes of the file without any of these tensors.
        """
        ends, units = self.of_ends(model), list(self.units)
        self.require_room(beside + budget.size_of(model, self.inner | ends))
        if self.options.embedding:
            beside += budget.size_of(model, ends)
        elif ends:
            names = mixes.ends_of(model)
            units += [names] if mixes.is_tied(model) else [(name,) for name in names]
        asked = [room := self.options.size - beside, list(map(list, units))]
        stored = {}
        if resumes and kept.exists():
            with loading.reading(kept):
                checks.version((stored := json.loads(kept.read_bytes()))["version"], _VERSION)
        types = stored["types"] if stored.get("asked") == asked else None
        types = types or budget.choose(model, units, batches, room)
        if not resumes:
            kept.parent.mkdir(exist_ok=True)
            with files.replacing(kept) as partial:
                partial.write_text(
                    json.dumps({"version": _VERSION, "asked": asked, "types": types})
                )
        self.inner = {name: types[name] for name in self.inner}
        self.chosen_ends = {name: types.get(name, own) for name, own in ends.items()}


def _warn_if_narrow(model: Any, name: str, types: dict[str, str]) -> None:
    usual = TYPES[mixes.MIXES[name].usual]
    narrow = {key: own for key, own in types.items() if own == usual.narrow}
    is_most = 2 * budget.size_of(model, narrow) > budget.size_of(model, types)
    if is_most and TYPES[str(usual.narrow)].bits > usual.bits:
        warnings.warn(
            f"256 does not divide most of this model's rows, so {name} stores them as the larger "
            f"{usual.narrow}, as llama-quantize does.",
            stacklevel=1,
        )


def in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} in {name}" for name, count in counts.items())
