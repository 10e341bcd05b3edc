"""How a weight came by its codes: the steps that ran, and why the others did not."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

CALIBRATION, GPTQ, OUTPUT_AWARE = "calibration", "GPTQ", "output-aware rounding"
COLUMN_SCALES, ROTATION, QAT, DISTILLATION = "column scales", "rotation", "QAT", "distillation"
RECONSTRUCTION = "reconstruction"
# The steps of a recipe that pack a weight.
STEPS = CALIBRATION, GPTQ, OUTPUT_AWARE, COLUMN_SCALES, ROTATION
UNMEASURED = "its inputs were not measured"
_BUILDS_ON = {GPTQ: [CALIBRATION], OUTPUT_AWARE: [CALIBRATION, GPTQ]}
_WORDS = {step: step for step in (*STEPS, QAT)}
_WORDS |= {CALIBRATION: "calibrated", OUTPUT_AWARE: "output-aware", ROTATION: "rotated"}


class History(NamedTuple):
    """Nothing may depend on `method` or `note`, which are for people."""

    method: str
    steps: tuple[str, ...] = ()
    left_out: Mapping[str, str] = {}
    note: str = ""

    @classmethod
    def of(cls, observer: str, *steps: str, note: str = "") -> "History":
        """Steps bring those that they build on."""
        method = ", ".join([observer, *(_WORDS[step] for step in steps)])
        implied = (earlier for step in steps for earlier in _BUILDS_ON.get(step, ()))
        return cls(method, (*implied, *steps), {}, note)

    @classmethod
    def read(cls, entry: Mapping[str, Any]) -> "History":
        """From `_asdict`. Before version 3, only the method's words told the steps."""
        method, note = str(entry["method"]), str(entry.get("note", ""))
        if "steps" in entry:
            left_out = {str(step): str(reason) for step, reason in entry["left_out"].items()}
            return cls(method, tuple(map(str, entry["steps"])), left_out, note)
        words = method.replace("error feedback", GPTQ).split(", ")
        steps = [step for word in words for step, own in _WORDS.items() if own == word]
        return cls.of(", ".join(w for w in words if w not in _WORDS.values()), *steps, note=note)

    def then(self, step: str) -> "History":
        return self._replace(steps=tuple(dict.fromkeys((*self.steps, step))))

    def without(self, step: str, reason: str) -> "History":
        return self._replace(left_out={**self.left_out, step: reason})

    def explained(self, reasons: Mapping[str, str]) -> "History":
        """With the reason for each step of a recipe that did not run."""
        return self._replace(left_out={s: reasons[s] for s in STEPS if s not in self.steps})


def tally(histories: Iterable[History]) -> list[dict[str, Any]]:
    """On how many tensors each step ran, with the reason None, and was left out for each reason."""
    counts: collections.Counter[tuple[str, str | None]] = collections.Counter()
    for own in histories:
        counts.update((dict.fromkeys(own.steps) | dict(own.left_out)).items())
    return [{"step": step, "reason": why, "tensors": n} for (step, why), n in counts.items()]


def in_words(tallied: Iterable[Mapping[str, Any]]) -> list[str]:
    groups = collections.defaultdict(list)
    for row in sorted(tallied, key=lambda row: row["reason"] is not None):
        groups[row["reason"], row["tensors"]].append(row["step"])
    lines = []
    for (reason, count), steps in groups.items():
        tensors, names = f"{count} tensor" + "s" * (count != 1), ", ".join(steps)
        if reason is None:
            lines.append(f"Ran on {tensors}: {names}.")
        else:
            lines.append(f"Left out of {tensors}: {names} ({reason}).")
    return lines
