"""The code and the stack of the kernels on a Cortex-M4, from GCC 12 with -O2."""

from collections.abc import Collection, Iterator

# Bytes of code, bytes of stack, and the functions that it calls.
_FUNCTIONS = {
    "load": (276, 24, ""),
    "search": (146, 20, ""),
    "requantize": (302, 56, ""),
    "store": (210, 48, "search requantize"),
    "clear": (22, 0, ""),
    "multiply": (312, 64, ""),
    "multiply_codes": (84, 36, ""),
    "multiply_taps": (298, 72, ""),
    "tile": (310, 472, "load store clear multiply"),
    "pointwise": (170, 64, "tile"),
    "convolution": (468, 112, "tile"),
    "vector": (220, 72, "load store multiply_codes"),
    "depthwise": (792, 448, "load store clear multiply_taps"),
    "combine": (376, 368, "load store"),
    "average_pool": (320, 184, "load store"),
    "softmax": (260, 80, "load store"),
    "max_pool": (500, 104, ""),
    "lookup": (292, 88, ""),
    "copy": (314, 64, ""),
}
_CALL_BYTES, _OWN_STACK = 16, 24


def code_bytes(calls: Collection[str]) -> int:
    """Of a model that calls these kernels."""
    used = {name for kernel in set(calls) for name in _reached(kernel)}
    return sum(_FUNCTIONS[name][0] for name in used) + _CALL_BYTES * len(calls)


def stack_bytes(calls: Collection[str]) -> int:
    return _OWN_STACK + max(map(_depth, set(calls)))


def _reached(name: str) -> Iterator[str]:
    yield name
    for called in _FUNCTIONS[name][2].split():
        yield from _reached(called)


def _depth(name: str) -> int:
    _, stack, called = _FUNCTIONS[name]
    return stack + max(map(_depth, called.split()), default=0)
