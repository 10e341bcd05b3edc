"""Shortens and wraps text, where matplotlib would let it run off the figure."""

import re
import textwrap
from collections.abc import Sequence

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

GAP = "\N{HORIZONTAL ELLIPSIS}"
_HINTING = 1.06  # A raster's glyphs can be this much wider than their outlines.


def plain(name: str) -> str:
    return name if name.isprintable() else repr(name)


def capacity(sample: str, size: float, room: float) -> int:
    """How many characters like the sample's fit on a line. `size` and `room` are in points."""
    sample = " ".join(sample.split()) or "n"
    width = text_to_path.get_text_width_height_descent(sample, FontProperties(size=size), False)[0]
    return max(int(len(sample) * room / (_HINTING * width)), 5)


def shortened(names: Sequence[str], length: int) -> list[str]:
    """Dotted names lose first the parts that do not tell them apart, and at last their middles."""
    short = list(names)
    parts = (part for name in names for part in name.split(".")[:-1] if not re.search(r"\d", part))
    for part in dict.fromkeys(parts):
        tried = [name if len(name) <= length else _without(part, name) for name in short]
        if len(set(tried)) == len(set(names)):
            short = tried
    if len({_cut(name, length) for name in short}) < len(set(names)):  # Keep their numbers.
        short = [re.sub(r"(?<=[a-zA-Z]{2})[a-zA-Z]+", "", name) for name in short]
    return [_cut(name, length) for name in short]


def _cut(name: str, length: int) -> str:
    half = (length - 1) // 2
    return name if len(name) <= length else name[:half] + GAP + name[-half:]


def _without(part: str, name: str) -> str:
    return re.sub(rf"(^|[.{GAP}]){re.escape(part)}[.{GAP}]", GAP, name)


def wrapped(text: str, length: int) -> str:
    """A word that is longer than a line is shortened, as it is most likely a layer's name."""
    text = re.sub(r"[^\s']+", lambda word: shortened([word[0]], length - 3)[0], text)
    return "\n".join(textwrap.fill(line, length) for line in text.split("\n"))
