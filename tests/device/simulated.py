"""A pytest plugin that adds the device "toy", whose memory and arithmetic are the CPU's.

To the package it is a foreign device, so it must move data itself. The device refuses operands
from the host, and counts what would cost time on a GPU. It has the limits of Apple's MPS, unless
simulated_cuda.py gives it CUDA's ways.
"""

import contextlib
import dataclasses
import functools
import importlib.resources
import traceback

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")
torch.toy.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
DEVICE, _CPU = torch.device("toy", 0), torch.device("cpu")
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These touch only a tensor's sizes and strides, so the CPU's kernels serve as they are.
_VIEWS = "as_strided", "view", "_reshape_alias", "unfold"
# What makes the host wait for a GPU, which no CUDA graph can hold.
_WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2"}
_WAITS |= {"unique_dim", "unique_consecutive", "histc", "repeat_interleave", "_linalg_check_errors"}
_FREE = "empty", "empty_strided", "resize_", "_local_scalar_dense", "record_stream"
_STAGED_BYTES = 2**16  # CUDA takes this much from the host's ordinary memory without a wait.
_memory, _listeners = [], []


class Mps:
    """It has no float64, and no operator for which this torch lists no MPS kernel."""

    has_float64 = False

    def chosen(self, name, operator, args, kwargs):
        """The operator that the device runs for this one, and its arguments."""
        if name.rstrip("_") not in self.operators:
            raise NotImplementedError(f"MPS has no {operator}")
        return operator, args

    def written(self, tensor):
        pass

    @functools.cached_property
    def operators(self):
        import yaml

        path = "packaged/ATen/native/native_functions.yaml"
        listing = (importlib.resources.files("torchgen") / path).read_text()
        # For convolutions, MPS has a branch of its own in torch's C++.
        return {"convolution", "convolution_backward"} | {
            entry["func"].partition("(")[0].partition(".")[0].rstrip("_")
            for entry in yaml.load(listing, yaml.CSafeLoader)
            if "ufunc_inner_loop" in entry
            or any("MPS" in keys for keys in entry.get("dispatch", ()))
        }


ways = Mps()


@dataclasses.dataclass
class Counts:
    """`waits` lists whatever makes the host wait: reads of values, and most copies."""

    launches: list = dataclasses.field(default_factory=list)
    waits: list = dataclasses.field(default_factory=list)
    bytes_to_host: int = 0
    bytes_from_host: int = 0


@contextlib.contextmanager
def counting():
    _listeners.append(counts := Counts())
    try:
        yield counts
    finally:
        _listeners.pop()


def count(**more):
    for counts in _listeners:
        for key, value in more.items():
            setattr(counts, key, getattr(counts, key) + value)


def _wait(name):
    """It names the package's line that is at fault."""
    if _listeners:
        frames = (f for f, _ in traceback.walk_stack(None))
        own = next((f for f in frames if f.f_globals["__name__"].startswith("nuq_observers")), None)
        count(waits=[name if own is None else f"{name} in {own.f_code.co_name}:{own.f_lineno}"])


def _copy(source, target, non_blocking=False):
    if source.device == target.device:
        count(launches=["copy"])
    elif source.is_cpu:
        count(bytes_from_host=target.nbytes)
        if not non_blocking or target.nbytes > _STAGED_BYTES:
            _wait("a copy to the device")
    else:
        count(bytes_to_host=source.nbytes)
        _wait("a copy to the host")
    on_host(target).copy_(on_host(source))
    ways.written(target)
    return target


def _storage_on(device, storage):
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )


def on_host(tensor):
    if tensor.device.type != "toy":
        return tensor
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    storage = _storage_on(_CPU, tensor.untyped_storage())
    return torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(storage, *place)


def _point_at(tensor, host):
    if host.dtype is torch.float64 and not ways.has_float64:
        raise TypeError("the device has no float64")
    _memory.append(storage := host.untyped_storage())
    place = host.storage_offset(), host.shape, host.stride()
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(_ON_CPU, tensor, _storage_on(DEVICE, storage), *place)
    return tensor


def _on_device(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _run(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if name in _VIEWS or name == "set_":
        return operator.redispatch(_ON_CPU, *args, **kwargs)
    if name == "_copy_from":
        return _copy(*args, **kwargs)
    changed = [a for a, own in zip(args, operator._schema.arguments, strict=False) if own.is_write]
    each(ways.written, [*changed, kwargs.get("out")])
    (operator, args), hosts = ways.chosen(name, operator, args, kwargs), {}

    def moved(value):
        if not isinstance(value, torch.Tensor):
            return _CPU if _is_ours(value) else value
        if id(value) not in hosts:
            hosts[id(value)] = value, _writable(value)
        return hosts[id(value)][1]

    args, kwargs = each(moved, args), {key: each(moved, own) for key, own in kwargs.items()}
    tensors = [tensor for tensor, _ in hosts.values()]
    is_indexing = name.lstrip("_").removesuffix("_impl_") in ("index", "index_put")
    if any(t.is_cpu and t.dim() for t in tensors) and not is_indexing:
        raise RuntimeError(f"{operator} got tensors on two devices")
    if name in _WAITS or (is_indexing and any(t.dtype is torch.bool for t in tensors)):
        _wait(name)
    if name not in _FREE:
        count(launches=[name])
    if name.startswith(("bitwise_", "remainder")) and isinstance(args[-1], int):
        args = args[0], torch.tensor(args[1], dtype=args[0].dtype)  # It was a tensor in C++.
    result = operator(*args, **kwargs)
    given = {id(host): tensor for tensor, host in hosts.values()}

    def returned(host):
        if not isinstance(host, torch.Tensor):
            return host
        return _point_at(given[id(host)], host) if id(host) in given else _on_device(host)

    return each(returned, result)


def each(function, value):
    """This runs for every operator, and pytree is slow."""
    if isinstance(value, list | tuple):
        return type(value)(each(function, own) for own in value)
    return function(value)


def _writable(tensor):
    """An empty tensor may be an output, which the operator resizes."""
    if tensor.device.type == "toy" and not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    return on_host(tensor)


def _is_ours(value):
    return isinstance(value, torch.device) and value.type == "toy"


def _convolution_backward(gradient, x, weight, *rest):
    operator = torch.ops.aten.convolution_backward.default
    return _run(operator, gradient, x, weight, [gradient.shape[1]], *rest)


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """The device has no allocator."""
    if storage.device.type != "toy":
        return clone(storage)
    _memory.append(copy := clone(_storage_on(_CPU, storage)))
    return _storage_on(DEVICE, copy)


torch.UntypedStorage.clone = _clone_storage
_FALLBACK, _KERNELS = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_FALLBACK.fallback(_run, "PrivateUse1")
_convolution = functools.partial(_run, torch.ops.aten.convolution.default)
_KERNELS.impl("convolution_overrideable", _convolution, "PrivateUse1")
_KERNELS.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
