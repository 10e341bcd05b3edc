"""Sums over the buckets of a vector."""

from collections.abc import Callable

import torch
from torch import Tensor


def each_bucket(reduce: Callable[..., Tensor], size: int, *vectors: Tensor) -> Tensor:
    """`reduce` takes a matrix of buckets from each vector. The last bucket may be short."""
    count = len(vectors[0])
    whole = count // size * size
    parts = [reduce(*(vector[:whole].view(-1, size) for vector in vectors))] if whole else []
    if whole < count:
        parts.append(reduce(*(vector[None, whole:] for vector in vectors)))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def l2(rows: Tensor) -> Tensor:
    """Each row's norm, at any magnitude."""
    norms, limits = torch.linalg.vector_norm(rows, dim=1), torch.finfo(rows.dtype)
    doubtful = ((norms < limits.tiny**0.4) | norms.isinf()).nonzero()[:, 0]
    if len(doubtful):  # Their squares may have left the dtype's range.
        rows = rows[doubtful]
        reach = rows.abs().amax(1, keepdim=True)
        scaled = torch.linalg.vector_norm(rows / reach.where(reach > 0, 1), dim=1)
        norms[doubtful] = scaled * reach[:, 0]
    return norms
