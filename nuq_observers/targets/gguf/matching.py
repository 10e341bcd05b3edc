"""Finds the tensors of a float file among those of its model, by their exact values.

llama.cpp's converter mostly renames, splits, stacks and reorders whole rows, and rows can be packed
one by one. Names only choose among tensors that are equal.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from nuq_observers.nn.names import list_names
from nuq_observers.targets.gguf.architectures import Names
from nuq_observers.targets.gguf.header import Tensors
from nuq_observers.targets.gguf.placement import (
    EMBEDDING,
    HEAD,
    Part,
    Place,
    Placement,
    Sources,
    all_rows,
)

DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_SLAB = 2**22  # Values that are cast at a time.
# These undo what the converter may do to values: shift a norm, or work out a rate of decay.
_INVERSES = (lambda x: x), (lambda x: x - 1), (lambda x: (-x).log())


def match(tensors: Tensors, sources: Sources, names: Names) -> Placement:
    """It refuses unless every tensor and every parameter is accounted for."""
    blocks = collections.defaultdict[int | None, tuple[list[str], list[str]]](lambda: ([], []))
    for side, own in enumerate((list(tensors), list(sources))):
        for name in own:
            blocks[block_of(name)][side].append(name)
    places, tied, kept = dict[str, Place](), dict[str, str](), list[str]()
    for theirs, ours in blocks.values():
        found = _Block({name: tensors[name] for name in theirs}, sources, ours, names).placement()
        places, tied, kept = places | found.places, tied | found.tied, kept + list(found.kept)
    return Placement(places, tied, tuple(kept))


def block_of(name: str) -> int | None:
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


class _Block:
    """The tensors of one layer block, or all that are outside the blocks."""

    def __init__(self, tensors: Tensors, sources: Sources, keys: list[str], names: Names) -> None:
        self.tensors, self.sources, self.keys, self.names = tensors, sources, keys, names
        self.places: dict[str, Place] = {}
        self._ours = functools.cache(self._hash_source)
        self._theirs = functools.cache(self._hash_tensor)

    def placement(self) -> Placement:
        for name in sorted(self.tensors, key=lambda name: name.endswith(".bias")):
            kind, shape, _ = self.tensors[name]
            if found := self._as_vector(name) or self._as_rows(name):
                is_float32 = kind is Type.F32 and name not in (EMBEDDING, HEAD)
                self.places[name] = Place(shape, *found, is_float32)
        used = {id(self.sources[key].value): key for key in self.keys if self._users(key)}
        twins = {key: used.get(id(self.sources[key].value)) for key in self.keys}
        tied = {key: twin for key, twin in twins.items() if twin and not self._users(key)}
        kept = [key for key in self.keys if key not in tied and not self._is_placed(key)]
        for name in {name for key in kept for name in self._users(key)}:
            del self.places[name]
        loose = [name for name in self.tensors if name not in self.places]
        for key in kept:
            if not (group := self._holders(key, loose)):
                near = f" Unmatched there: {list_names(loose)}." if loose else ""
                raise ValueError(f"none of its tensors has the values of {key}.{near}")
            loose = [name for name in loose if name not in group]
        if loose:
            raise ValueError(f"the model has nothing with the values of {list_names(loose)}.")
        return Placement(self.places, tied, tuple(kept))

    def _users(self, key: str) -> dict[str, Tensor]:
        parts = ((name, part) for name, place in self.places.items() for part in place.parts)
        found = collections.defaultdict(list)
        for name, part in parts:
            if part.source == key:
                found[name].append(part.rows)
        return {name: torch.cat(rows) for name, rows in found.items()}

    def _is_placed(self, key: str) -> bool:
        source, users = self.sources[key], self._users(key)
        if not users:  # A file needs few of a model's buffers.
            return not isinstance(source.value, nn.Parameter)
        rows = torch.cat([*users.values()]).unique()
        # The converter may cut off the rows that no token has.
        count = int(rows[-1]) + 1 if users.keys() <= {EMBEDDING, HEAD} else source.matrix_shape[0]
        return len(rows) == count

    def _as_vector(self, name: str) -> tuple[tuple[Part, ...], int] | None:
        size = math.prod(self.tensors[name][1])
        vectors = [key for key in self.keys if self.sources[key].is_vector]
        if name.endswith(".bias") and (weight := self.places.get(name[:-4] + "weight")):
            parts = tuple(Part(key.removesuffix("weight") + "bias", r) for key, r in weight.parts)
            if all(key in vectors for key, _ in parts) and self._equals(name, parts, 0):
                return parts, 0
        found = {
            key: (parts, shift)
            for key in vectors
            if self.sources[key].matrix_shape[0] == size
            for parts, shift in itertools.product([(Part(key, all_rows(size)),)], (1, 0))
            if self._equals(name, parts, shift)
        }
        return found[self._only(name, list(found))] if found else None

    def _equals(self, name: str, parts: Iterable[Part], shift: int) -> bool:
        theirs = self._values(name).flatten()
        ours = torch.cat([self.sources.matrix(key)[rows, 0] for key, rows in parts])
        if shift and (ours.half() + shift).to(theirs.dtype).equal(theirs):
            return True  # The converter computes in float16 if the checkpoint has it.
        if (ours.float() + shift).to(theirs.dtype).equal(theirs):
            return True
        # The model was loaded in a narrower dtype than the checkpoint has for its vectors.
        rounding = torch.finfo(ours.dtype).eps / 2, shift * torch.finfo().eps
        return ours.itemsize < 4 and (theirs.float() - shift).allclose(ours.float(), *rounding)

    def _as_rows(self, name: str) -> tuple[tuple[Part, ...], int] | None:
        """Each run comes from the source that has the most of the next rows."""
        kind, shape, _ = self.tensors[name]
        matrices = (key for key in self.keys if not self.sources[key].is_vector)
        fitting = [key for key in matrices if self.sources[key].matrix_shape[1:] == shape[-1:]]
        parts, start, count = [], 0, math.prod(shape[:-1])
        while start < count:
            runs = {}
            for key in sorted(fitting, key=lambda key: self.names.of(key) != name):
                runs[key] = self._run(name, key, start)
                if runs[key] == count and self.names.of(key) == name:
                    break
            if not (length := max(runs.values(), default=0)):
                return None
            key = self._only(name, [key for key, own in runs.items() if own == length])
            theirs = self._theirs(name, self.sources[key].value.dtype)[start : start + length]
            ours = self._ours(key, kind)
            unused = ours.copy()  # Of equal rows, those that no other tensor has come first.
            for taken in self._users(key).values():
                unused[taken] = ~ours[taken]
            choices = (_positions(theirs, own) for own in (unused, ours))
            if (rows := next((own for own in choices if own is not None), None)) is None:
                return None
            parts.append(Part(key, torch.from_numpy(rows).int()))
            start += length
        return tuple(parts), 0

    def _run(self, name: str, key: str, start: int) -> int:
        ours = self._ours(key, self.tensors[name][0])
        theirs = self._theirs(name, self.sources[key].value.dtype)[start : start + len(ours)]
        return int(np.append(np.isin(theirs, ours), False).argmin()) if theirs[0] in ours else 0

    def _only(self, name: str, keys: list[str]) -> str:
        """Equal float tensors differ once they are quantized, so the choice matters."""
        keys = [key for key in keys if self.names.of(key) == name] or keys
        if len({id(self.sources[key].value) for key in keys}) > 1:
            raise ValueError(f"{name} could be any of {list_names(keys)}, which are equal.")
        return keys[0]

    def _holders(self, key: str, loose: list[str]) -> tuple[str, ...] | None:
        """The tensors that together have this source's values, in any order."""
        ours = self.sources.matrix(key).flatten()
        groups = (g for count in (1, 2, 3) for g in itertools.combinations(loose, count))
        for group in groups:
            if sum(math.prod(self.tensors[name][1]) for name in group) != len(ours):
                continue
            theirs = torch.cat([self._values(name).flatten() for name in group])
            if self.sources[key].view:
                own, other = (_sorted(x.to(theirs.dtype).to(ours.dtype)) for x in (ours, theirs))
                is_found = np.array_equal(own, other)
            else:
                own, rounding = _sorted(ours), torch.finfo(ours.dtype).eps + 1e-3
                undone = (_sorted(undo(theirs.float())) for undo in _INVERSES)
                is_found = any(np.allclose(other, own, rounding, 1e-5) for other in undone)
            if is_found:
                return group
        return None

    def _values(self, name: str, rows: slice = slice(None)) -> Tensor:
        kind, _, data = self.tensors[name]
        return torch.tensor(data.reshape(-1, data.shape[-1])[rows], device="cpu").view(DTYPES[kind])

    def _hash_source(self, key: str, kind: Type) -> np.ndarray:
        """Both sides go through both dtypes, as either may have rounded the checkpoint's values."""
        matrix = self.sources.matrix(key)
        slabs = matrix.split(max(_SLAB // matrix.shape[1], 1))
        return _hashes(slab.to(DTYPES[kind]).to(matrix.dtype) for slab in slabs)

    def _hash_tensor(self, name: str, dtype: torch.dtype) -> np.ndarray:
        *rows, columns = self.tensors[name][1]
        step = max(_SLAB // columns, 1)
        slabs = (slice(start, start + step) for start in range(0, math.prod(rows), step))
        return _hashes(self._values(name, slab).to(dtype) for slab in slabs)


def _sorted(values: Tensor) -> np.ndarray:
    return np.sort(values.float().numpy())


def _hashes(slabs: Iterator[Tensor]) -> np.ndarray:
    """64 bits for each row."""
    rows = (row for slab in slabs for row in slab.contiguous().view(torch.uint8).numpy())
    return np.fromiter((hash(row.tobytes()) for row in rows), np.int64)


def _positions(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray | None:
    """Where in `ours` each of `theirs` is, or None if `ours` has one of them less often.

    One that is there several times keeps its place beside its neighbours, or else its order.
    """
    _, labels = np.unique(np.concatenate([theirs, ours]), return_inverse=True)
    theirs, ours, index = labels[: len(theirs)], labels[len(theirs) :], np.arange(len(theirs))
    counts, order = np.bincount(ours), ours.argsort(kind="stable")
    if (np.bincount(theirs, minlength=len(counts)) > counts).any():
        return None
    first = counts.cumsum() - counts
    found = np.where(counts[theirs] == 1, order[first[theirs]], -1)
    anchors, is_free = np.flatnonzero(found >= 0), counts[ours] > 1
    rest = index[found < 0]
    if len(anchors):
        after = anchors.searchsorted(rest)
        sides = anchors[np.stack([after - 1, after]).clip(0, len(anchors) - 1)]
        nearest = abs(sides - rest).argsort(axis=None, kind="stable")
        rows, near = np.tile(rest, 2)[nearest], sides.flatten()[nearest]
        for row, place in zip(rows, found[near] + rows - near, strict=True):
            fits = 0 <= place < len(ours) and is_free[place] and ours[place] == theirs[row]
            if fits and found[row] < 0:
                found[row], is_free[place] = place, False
    for row in index[found < 0]:
        while not is_free[place := order[first[theirs[row]]]]:
            first[theirs[row]] += 1
        found[row], is_free[place] = place, False
    return found
