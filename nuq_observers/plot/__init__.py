"""Pictures of levels and errors. They need no display: call ``ax.figure.savefig(...)``."""

from nuq_observers.plot.comparisons import compare, errors
from nuq_observers.plot.grid import layers
from nuq_observers.plot.tables import history, levels, mapping

__all__ = ["compare", "errors", "history", "layers", "levels", "mapping"]
