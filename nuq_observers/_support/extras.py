"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def required(package: str, extra: str | None = None) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this part of nuq_observers needs {package} ({error}). Run `pip install {package}`, "
            f"or `pip install '.[{extra or package}]'` in a clone of nuq_observers."
        ) from error
