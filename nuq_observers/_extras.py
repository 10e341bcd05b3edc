"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def required(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this part of nuq_observers needs {extra} ({error}). Run `pip install {extra}`, or "
            f"`pip install '.[{extra}]'` in a clone of nuq_observers."
        ) from error
