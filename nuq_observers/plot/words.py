"""Measures text, and shortens it to the room that it has. All lengths are in points."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

SMALLEST = 6.0  # Smaller type cannot be read in print.
_HINTING = 1.06  # A raster's glyphs can be this much wider than their outlines.
_GAP = "\N{HORIZONTAL ELLIPSIS}"


def plain(name: str) -> str:
    return name if name.isprintable() else repr(name)


def font_of(text: Text, size: float) -> FontProperties:
    font = text.get_fontproperties().copy()
    font.set_size(size)
    return font


def width(line: str, font: FontProperties, math: bool = False) -> float:
    # The cache must not hold a font that its owner may change.
    return _width(line, font.copy(), math) if line else 0.0


@functools.lru_cache(maxsize=8192)
def _width(line: str, font: FontProperties, math: bool) -> float:
    return _HINTING * text_to_path.get_text_width_height_descent(line, font, math)[0]


def shortened(names: Sequence[str], font: FontProperties, room: float) -> list[str]:
    """Dotted names that fit. They lose first the parts that do not tell them apart."""

    def fits(name: str) -> bool:
        return width(name, font) <= room

    if all(map(fits, names)):
        return list(names)
    split = [name.split(".") for name in dict.fromkeys(names)]
    same = itertools.takewhile(
        lambda parts: len(set(parts)) == 1 and not re.search(r"\d", parts[0]),
        zip(*(parts[:-1] for parts in split), strict=False),
    )
    shared = len(list(same)) * (len(split) > 1)
    split = [[_GAP] * (shared > 0) + parts[shared:] for parts in split]
    spare: list[str] = []
    last = {part for parts in split for part in [p for p in parts if not p.isdigit()][-1:]}
    for part in dict.fromkeys(part for parts in split for part in parts[:-1]):
        if part not in last and not re.search(r"\d", part):
            rest = {_joined(_without(parts, [*spare, part])) for parts in split}
            spare += [part] * (len(rest) == len(split))
    short = (next(filter(fits, _ever_shorter(parts, spare)), _GAP) for parts in split)
    return list(map(dict(zip(dict.fromkeys(names), short, strict=True)).__getitem__, names))


def _ever_shorter(parts: list[str], spare: list[str]) -> Iterator[str]:
    for count in range(len(spare) + 1):
        yield _joined(kept := _without(parts, spare[:count]))
    for length in range(min(max(map(len, kept)), 120), 8, -1):
        yield _joined([_cut(part, length) for part in kept])
    for length in range(4, 0, -1):  # The numbers stay whole.
        yield (name := re.sub(rf"([a-zA-Z]{{{length}}})[a-zA-Z]+", r"\1", _joined(kept)))
    yield from (_cut(name, length) for length in range(min(len(name), 120), 1, -1))


def _without(parts: list[str], dropped: list[str]) -> list[str]:
    return [_GAP if part in dropped else part for part in parts[:-1]] + parts[-1:]


def _joined(parts: list[str]) -> str:
    return re.sub(rf"\.?{_GAP}[.{_GAP}]*", _GAP, ".".join(parts))


def _cut(word: str, length: int) -> str:
    head = (length - 1) // 2
    return word if len(word) <= length else word[:head] + _GAP + word[head + 1 - length :]


def first_clauses(sentence: str, font: FontProperties, room: float) -> str:
    """As many of its clauses as fit."""
    clauses = sentence.split(", ")
    starts = (", ".join(clauses[:count]) for count in range(len(clauses), 0, -1))
    return next((start for start in starts if width(start, font) <= room), "")


class Caption:
    """A title or a label, which shrinks, wraps and is cut to fit. The user may still change it."""

    def __init__(self, text: Text) -> None:
        self.text = text
        self._full, self._size = self._shown = self._current()

    def fit(self, room: float) -> float:
        """Returns the width that it then takes."""
        words, size = self._current()
        self._full = self._full if words == self._shown[0] else words
        self._size = self._size if size == self._shown[1] else size
        math = self.text.get_parse_math() and "$" in self._full
        lines, font = self._full.split("\n"), font_of(self.text, self._size)
        if not math:  # A formula cannot be broken.
            lines, font = self._fitted(lines, room)
        self.text.set(text="\n".join(lines), fontsize=font.get_size())
        self._shown = self._current()
        return 0 if math else max(width(line, font) for line in lines)

    def _current(self) -> tuple[str, float]:
        return self.text.get_text(), float(self.text.get_fontsize())

    def _fitted(self, lines: list[str], room: float) -> tuple[list[str], FontProperties]:
        least = min(self._size, SMALLEST)
        for share, wraps in ((1, False), (0.9, False), (0.8, False), (0.8, True), (0.7, True)):
            font = font_of(self.text, max(share * self._size, least))
            measure = functools.partial(width, font=font)
            tried = _halves(lines[0], measure) if wraps and len(lines) == 1 else lines
            if max(map(measure, tried)) <= room:
                return tried, font
        return [_squeezed(line, font, room) for line in tried], font


def _halves(line: str, measure: Callable[[str], float]) -> list[str]:
    splits = ([line[: gap.start()], line[gap.end() :]] for gap in re.finditer(" ", line))
    return min(splits, key=lambda halves: max(map(measure, halves)), default=[line])


def _squeezed(line: str, font: FontProperties, room: float) -> str:
    longest = max(line.split(" "), key=len)
    left = room - width(line, font) + width(longest, font)
    if left < room / 3:
        longest, left = line, room
    return line.replace(longest, shortened([longest], font, left)[0], 1)
