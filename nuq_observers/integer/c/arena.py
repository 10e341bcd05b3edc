"""Gives each buffer its width and its place in one block of RAM, and each kernel its scratch."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nuq_observers.integer.c.steps import Buffer, Scratch, Step

_ALIGNMENT = 4

Span = tuple[int, int]


class Arena(NamedTuple):
    """All offsets are in bytes.

    Attributes:
        bits: the width of each buffer's codes.
        scratch: the offset and the size of the tile, for each step that needs any.
    """

    size: int
    offsets: dict[Buffer, int]
    bits: dict[Buffer, int]
    scratch: dict[Step, tuple[int, int]]


def plan(steps: Sequence[Step], value_bytes: int) -> Arena:
    """The first of these that has the least peak, as a byte for each code is the fastest."""
    arenas = []
    for mixes_widths in (True, False):
        owners, lives = _lives(steps, mixes_widths)
        packed = dict.fromkeys(lives, 1)
        for buffer, owner in owners.items():
            packed[owner] = max(packed[owner], buffer.packed_bits)
        for bits in (_unpacked(steps, lives, packed, value_bytes), packed):
            spans = _placed(lives, bits)
            arenas.append((_top(spans.values()), owners, lives, bits, spans))
    peak, owners, lives, bits, spans = min(arenas, key=lambda arena: arena[0])
    size, scratch = peak, {}
    for index, step in enumerate(steps):
        if step.scratch is not None:
            taken = [spans[buffer] for buffer, life in lives.items() if index in life]
            start, end, tile = _scratch(step.scratch, taken, _with_scratch(peak), value_bytes)
            scratch[step], size = (start, tile), max(size, end)
    offsets = {buffer: spans[owner][0] for buffer, owner in owners.items()}
    widths = collections.defaultdict(lambda: 8, {b: bits[owner] for b, owner in owners.items()})
    return Arena(_aligned(size), offsets, widths, scratch)


def _with_scratch(peak: int) -> int:
    """The kernels may take a little more, to decode a weight once for more outputs."""
    return peak + max(peak // 8, 2560)


def _lives(
    steps: Sequence[Step], mixes_widths: bool
) -> tuple[dict[Buffer, Buffer], dict[Buffer, range]]:
    """The buffer whose room each one has, and the steps during which each of those is in use."""
    last = {x.buffer: n for n, step in enumerate(steps) for x in (*step.inputs, step.output)}
    owners: dict[Buffer, Buffer] = {}
    lives: dict[Buffer, range] = {}
    for index, step in enumerate(steps):
        if (buffer := step.output.buffer).name or buffer in owners:
            continue
        spent = [x.buffer for x in step.inputs if last[x.buffer] == index]
        spent = [own for own in spent if mixes_widths or own.packed_bits == buffer.packed_bits]
        owner = next((owners[own] for own in spent if _can_replace(step, own)), buffer)
        owners[buffer] = owner
        lives[owner] = range(lives[owner].start if owner in lives else index, last[buffer] + 1)
    return owners, lives


def _can_replace(step: Step, buffer: Buffer) -> bool:
    is_alike = all(x.has_the_places_of(step.output) for x in step.inputs if x.buffer is buffer)
    return step.can_overwrite and not buffer.name and is_alike


def _unpacked(
    steps: Sequence[Step], lives: dict[Buffer, range], packed: dict[Buffer, int], value_bytes: int
) -> dict[Buffer, int]:
    """Each buffer gets a byte for a code if the peak stays, and no kernel loses scratch memory."""
    bits, in_use = dict(packed), collections.Counter[int]()
    for buffer, life in lives.items():
        in_use.update(dict.fromkeys(life, _bytes(buffer, bits[buffer])))
    peak = max(in_use.values(), default=0)
    for index, step in enumerate(steps):
        wanted = step.scratch.values(step.scratch.tiles[-1]) * value_bytes if step.scratch else 0
        in_use[index] += max(wanted - (_with_scratch(peak) - peak), 0)
    for buffer, life in lives.items():
        more = _bytes(buffer, 8) - _bytes(buffer, bits[buffer])
        if all(in_use[index] + more <= peak for index in life):
            in_use.update(dict.fromkeys(life, more))
            bits[buffer] = 8
    return bits


def _placed(lives: dict[Buffer, range], bits: dict[Buffer, int]) -> dict[Buffer, Span]:
    """From the largest down, each takes the first gap that holds it."""
    spans: dict[Buffer, Span] = {}
    for buffer in sorted(lives, key=lambda own: -_bytes(own, bits[own])):
        size, life = _bytes(buffer, bits[buffer]), lives[buffer]
        taken = [s for b, s in spans.items() if life[0] <= lives[b][-1] and lives[b][0] <= life[-1]]
        start = next((first for first, end in _gaps(taken) if end - first >= size), _top(taken))
        spans[buffer] = start, start + size
    return spans


def _scratch(
    need: Scratch, taken: list[Span], limit: int, value_bytes: int
) -> tuple[int, int, int]:
    """Its start, its end, and the largest tile that fits below `limit`, or else the least."""
    gaps = [*_gaps(taken), (_top(taken), limit)]
    for tile in reversed(need.tiles):
        size = need.values(tile) * value_bytes
        if (start := next((first for first, end in gaps if end - first >= size), None)) is not None:
            return start, start + size, tile
    return _top(taken), _top(taken) + size, tile


def _gaps(taken: list[Span]) -> list[Span]:
    found, top = [], 0
    for first, end in sorted(taken):
        found += [(top, first)] if first > top else []
        top = max(top, end)
    return found


def _top(spans: Iterable[Span]) -> int:
    return max((end for _, end in spans), default=0)


def _bytes(buffer: Buffer, bits: int) -> int:
    return _aligned(-(-buffer.size * bits // 8))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
