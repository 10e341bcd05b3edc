"""Gradient compression, and a hook that makes DistributedDataParallel use it."""

from nuq_observers.compress.base import Compressor
from nuq_observers.compress.ddp import HookState, hook
from nuq_observers.compress.message import Message
from nuq_observers.compress.registry import METHODS, create

__all__ = ["METHODS", "Compressor", "HookState", "Message", "create", "hook"]
