"""The methods by name."""

import inspect
from typing import Any

from nuq_observers._support import checks
from nuq_observers.compress import adaptive, buckets, rotated, simple, sparse
from nuq_observers.compress.base import Compressor, options_class

_CLASSES: dict[str, type[Compressor]] = {
    **dict.fromkeys(buckets.FIXED, buckets.FixedLevels),
    **dict.fromkeys(("alq", "alq_nb", "amq", "amq_nb"), adaptive.NormalModel),
    "optimal": adaptive.Optimal,
    "rotated": rotated.Rotated,
    "qsgd": buckets.Qsgd,
    "sparse": sparse.Sparse,
    "top_k": sparse.TopK,
    "one_bit": simple.OneBit,
    "bucket_uniform": simple.BucketUniform,
    "none": simple.Uncompressed,
}
METHODS = tuple(_CLASSES)
_REPLACED = ("inv", "amq_lr", "amq_epochs")


def create(name: str = "rotated", **options: Any) -> Compressor:
    """Makes a compressor.

    Args:
        name: one of `METHODS`.
        **options: the method's own, such as `bits` and `bucket_size`. The manual's page on gradient
            compression lists them.

    Examples:
        >>> import torch
        >>> compressor = create("top_k", k=0.5)
        >>> compressor.decompress(compressor.compress(torch.tensor([1.0, -4.0, 3.0, 2.0])))
        tensor([ 0., -4.,  3.,  0.])
    """
    checks.one_of("name", name, METHODS)
    cls = _CLASSES[name]
    allowed = inspect.signature(options_class(cls)).parameters
    for option in options:
        if option not in allowed:
            hint = " Exact updates have replaced it." if option in _REPLACED else ""
            raise TypeError(f"{name} has no option {option!r}, only {', '.join(allowed)}.{hint}")
    checked = options_class(cls)(**options)
    if name in ("q", "nuq") and "zero" not in options and checked.bits > 1:
        cls = buckets.ZeroByDefault
    return cls(name, checked)
