"""A pytest plugin that gives the simulated device CUDA's ways, and the package's CUDA kernels.

Those run in the emulator that NUQ_TEST_EMULATOR names. The package takes the device for a GPU, and
gets stand-ins for what it asks of `torch.cuda`. All work is done at once, so streams show nothing.
"""

import contextlib
import ctypes
import os
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import simulated
import torch
from simulated import DEVICE, each, on_host

from nuq_observers import ops
from nuq_observers._kernels import abi, cuda, loader
from nuq_observers._support import devices, torch_c
from nuq_observers.compress import ddp
from nuq_observers.compress.channel import Channel

MEMORY = 2**32
LIBRARY = abi.open_library(Path(os.environ["NUQ_TEST_EMULATOR"]))
_LAUNCHES, _ONE_KERNEL = ctypes.c_long.in_dll(LIBRARY, "emulator_launches"), threading.Lock()
_sealed, _is_on_host, _generators = set(), {}, {}


def _memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


class Cuda:
    has_float64 = True

    def chosen(self, name, operator, args, kwargs):
        if not all(g._cdata in _generators for g in (*args, *kwargs.values()) if _draws(g)):
            raise RuntimeError(f"{operator} got a generator of the host")
        if name in ("div", "div_") and not kwargs.get("rounding_mode") and _is_number(args[1]):
            wide = torch.promote_types(torch.result_type(*args), torch.float32)
            reciprocal = torch.tensor(float(args[1]), dtype=torch.float64).reciprocal().to(wide)
            product = torch.ops.aten.mul_ if name == "div_" else torch.ops.aten.mul
            return product, (args[0], float(reciprocal))
        if name == "histc" and not args[0].is_floating_point():  # The CPU's takes no integers.
            return lambda x, *rest: operator(x.double(), *rest).to(x.dtype), args
        return operator, args

    def written(self, tensor):
        if isinstance(tensor, torch.Tensor):
            _sealed.discard(_memory_of(tensor))


def _draws(value):
    return isinstance(value, torch.Generator)


def _is_number(value):
    return not isinstance(value, torch.Tensor) or (value.is_cpu and not value.dim())


class _Generator(torch.Generator):
    device = DEVICE


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return _draws(value)

    def __call__(cls, device="cpu"):
        if torch.device(device).type != "toy":
            return torch.Generator(device)
        made = _Generator()
        return _generators.setdefault(made._cdata, made)


def _data_ptr(tensor, data_ptr=torch.Tensor.data_ptr):
    _is_on_host[address := data_ptr(tensor)] = tensor.is_cpu
    return address


def _launch(kernels, function, *arguments, call=cuda.Cuda._call):
    """A kernel gets bare addresses, so that is where one of the host's has to be caught."""
    words = [own for own in arguments if isinstance(own, int)]
    words += [w for own in arguments if isinstance(own, bytes) for w in memoryview(own).cast("q")]
    if any(map(_is_on_host.get, filter(None, words))):
        raise RuntimeError(f"{function.__name__} got an address on the host")
    with _ONE_KERNEL:
        before, status = _LAUNCHES.value, call(kernels, function, *arguments)
        simulated.count(launches=[function.__name__] * (_LAUNCHES.value - before))
    return status


def _open(name, open_library=loader._open):
    return LIBRARY if name == "libnuq_cuda.so" else open_library(name)


def _all_to_all(channel, incoming, outgoing, *lengths, on_cpu=Channel.all_to_all):
    on_cpu(channel, on_host(incoming), on_host(outgoing), *lengths)


def _collective(operator):
    """Gloo carries the device's tensors, as NCCL would."""

    def run(*args):
        result = operator(*each(lambda own: on_host(own) if torch.is_tensor(own) else own, args))
        return (args[0], result[1]) if isinstance(result, tuple) else result

    return run


def _lstm_cell(of_input, of_hidden, cell, *biases):
    taken, kept, new, shown = sum(_present(of_input, of_hidden, *biases)).chunk(4, 1)
    cell = kept.sigmoid() * cell + taken.sigmoid() * new.tanh()
    return shown.sigmoid() * cell.tanh(), cell, cell


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        sum(_present(*own)).chunk(3, 1)
        for own in ((of_input, input_bias), (of_hidden, hidden_bias))
    )
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new.lerp(hidden, (x[1] + h[1]).sigmoid()), new


def _present(*tensors):
    return [tensor for tensor in tensors if tensor is not None]


def _autocast(function):
    def run(*args):
        dtype = torch.get_autocast_dtype("toy")
        with torch.autocast("toy", enabled=False):
            return function(*(own.to(dtype) if torch.is_tensor(own) else own for own in args))

    return run


_STREAM = SimpleNamespace(record_event=object, wait_event=lambda event: None)
vars(torch.cuda).update(
    device=lambda index: contextlib.nullcontext(),
    set_device=lambda device: None,
    current_stream=lambda device: _STREAM,
    stream=lambda stream: contextlib.nullcontext(),
    is_current_stream_capturing=lambda: False,
    get_device_capability=lambda device: (9, 0),
    mem_get_info=lambda device: (MEMORY, MEMORY),
    memory_reserved=lambda device: 0,
    memory_allocated=lambda device: 0,
)
simulated.ways, devices._CUDA = Cuda(), DEVICE.type
cuda.Cuda._call, loader._open, Channel.all_to_all = _launch, _open, _all_to_all
torch.Tensor.data_ptr, torch_c.cuda_stream = _data_ptr, lambda index: 0
torch_c.lazy_clone = lambda tensor: _sealed.add(_memory_of(tensor))
torch_c.is_copy_on_write = lambda tensor: _memory_of(tensor) in _sealed


def _like(module, **members):
    """Torch's own code keeps the real ones."""
    return SimpleNamespace(**vars(module) | members)


devices.torch = ops.arguments.torch = _like(torch, Generator=_AnyGenerator("Generator", (), {}))
ddp.torch = _like(
    torch,
    cuda=_like(torch.cuda, Stream=lambda device: _STREAM),
    futures=_like(torch.futures, Future=lambda devices: torch.futures.Future()),
)
_ALL, _ATEN, _COLLECTIVES = (torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d"))
_ALL.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Of the kernels that these replace.
    _ATEN.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    _ATEN.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    _ATEN.impl("conv2d", _autocast(torch.conv2d), "AutocastPrivateUse1")
    for name in ("allreduce_", "allgather_", "broadcast_"):
        _COLLECTIVES.impl(name, _collective(getattr(torch.ops.c10d, name).default), "PrivateUse1")
