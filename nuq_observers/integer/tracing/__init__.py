"""Turns a float model into stages, through torch.export."""

from nuq_observers.integer.tracing.graphs import Trace, trace

__all__ = ["Trace", "trace"]
