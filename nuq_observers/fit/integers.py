"""Tables of integers times one step, and tables that an offset has moved."""

import numpy as np

from nuq_observers import levels
from nuq_observers.fit import methods
from nuq_observers.fit.distribution import Distribution

# The shares of a table's range that may lie on one side of zero.
_OFFSET_SHARES = 2.0 ** -np.arange(1, 7.5, 0.5)
_STEPS = 2**12  # For the offsets of a table that has no step of its own.


def restricted(table: np.ndarray, bits: int) -> np.ndarray:
    """The nearest table of integers of that width, sign included, at the size of `table`."""
    largest, top = abs(table).max(), 2 ** (bits - int(table[0] < 0)) - 1
    places = np.arange(len(table)) - (centre := abs(table).argmin())
    integers = np.rint(table.astype(np.float64) / largest * top) - places
    # Levels that collide move apart, away from the one nearest zero.
    integers[centre:] = np.maximum.accumulate(integers[centre:])
    integers[: centre + 1] = np.minimum.accumulate(integers[centre::-1])[::-1]
    # Those that this pushes beyond an end move back.
    middle = integers[centre]
    integers = integers.clip(min(-top - places[0], middle), max(top - places[-1], middle))
    integers = np.unique((integers + places).clip(-top, top)) + 0.0
    return (integers / top * largest).astype(np.float32)


def with_best_offset(
    data: Distribution,
    signed: np.ndarray,
    unsigned: np.ndarray,
    clips: bool,
    stochastic: bool,
    share: float = 1,
) -> np.ndarray:
    """`signed`, or `unsigned` less a whole number of its steps: whichever has the least error.

    Args:
        clips: whether the table will be clipped to suit the data. If not, it must cover them.
        share: of the error of `signed`, which a moved table must stay below.
    """
    steps = levels.steps_in(unsigned)
    own = unsigned.astype(np.float64) / abs(unsigned).max()
    own = own * _STEPS if steps is None else np.rint(own * steps)
    own -= own[0]
    below = own[-1] * -data.low / (max(data.high, 0) - data.low)
    offsets = [np.ceil(below) if data.high >= -data.low else np.floor(below)]
    if clips:
        offsets += [*np.rint(own[-1] * _OFFSET_SHARES), 0]
    moved = (own - offset for offset in np.unique(offsets))
    tables = [signed, *((table / abs(table).max()).astype(np.float32) for table in moved)]

    def error(table: np.ndarray) -> float:
        if clips:
            return methods.best_stretch(data, table, stochastic)[1]
        return float(data.error(table * (data.reach / abs(table).max()), stochastic))

    return min(tables, key=lambda table: error(table) * (share if table is signed else 1))
