"""A pytest plugin that adds the device "toy", whose memory and arithmetic are the CPU's.

To the package it is a foreign device, so it gets the PyTorch reference and must move data itself.
Like Apple's MPS, it refuses float64, mixed devices, and every operator for which this torch lists
no MPS kernel.
"""

import contextlib
import functools
import importlib.resources

import torch
import yaml
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")
torch.toy.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
DEVICE, _CPU = torch.device("toy", 0), torch.device("cpu")
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These touch only a tensor's sizes and strides, so the CPU's kernels serve as they are.
_VIEWS = "as_strided", "view", "_reshape_alias", "unfold"
# What makes the host wait for a GPU, which no CUDA graph can hold.
_WAITS = "_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2"
_memory, _listeners = [], []


def _mps_operators():
    listing = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    return {
        entry["func"].partition("(")[0].partition(".")[0].rstrip("_")
        for entry in yaml.load(listing.read_text(), yaml.CSafeLoader)
        if any("MPS" in keys for keys in entry.get("dispatch", ())) or "ufunc_inner_loop" in entry
    }


# For convolutions, MPS has a branch of its own in torch's C++.
_KNOWN = _mps_operators() | {"convolution", "convolution_backward"}


@contextlib.contextmanager
def host_waits():
    """Lists whatever would break a CUDA graph: reads of values, and copies to or from the host."""
    _listeners.append(found := [])
    try:
        yield found
    finally:
        _listeners.pop()


def _note_wait(name):
    for found in _listeners:
        found.append(name)


def _storage_on(device, storage):
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )


def _on_host(tensor):
    if tensor.device.type != "toy":
        return tensor
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    storage = _storage_on(_CPU, tensor.untyped_storage())
    return torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(storage, *place)


def _point_at(tensor, host):
    if host.dtype is torch.float64:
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
        source, target = args[:2]
        if source.device != target.device:
            _note_wait("a copy between host and device")
        _on_host(target).copy_(_on_host(source))
        return target
    if name.rstrip("_") not in _KNOWN:
        raise NotImplementedError(f"MPS has no {operator}")
    hosts = {}

    def moved(value):
        if not isinstance(value, torch.Tensor):
            return _CPU if _is_ours(value) else value
        if id(value) not in hosts:
            hosts[id(value)] = value, _writable(value)
        return hosts[id(value)][1]

    args, kwargs = _each(moved, args), {key: _each(moved, own) for key, own in kwargs.items()}
    tensors = [tensor for tensor, _ in hosts.values()]
    is_indexing = name.lstrip("_").removesuffix("_impl_") in ("index", "index_put")
    if any(t.is_cpu and t.dim() for t in tensors) and not is_indexing:
        raise RuntimeError(f"{operator} got tensors on two devices")
    if name in _WAITS or (is_indexing and any(t.dtype is torch.bool for t in tensors)):
        _note_wait(name)
    if name.startswith(("bitwise_", "remainder")) and isinstance(args[-1], int):
        args = args[0], torch.tensor(args[1], dtype=args[0].dtype)  # It was a tensor in C++.
    result = operator(*args, **kwargs)
    given = {id(host): tensor for tensor, host in hosts.values()}

    def returned(host):
        if not isinstance(host, torch.Tensor):
            return host
        return _point_at(given[id(host)], host) if id(host) in given else _on_device(host)

    return _each(returned, result)


def _each(function, value):
    """This runs for every operator, and pytree is slow."""
    if isinstance(value, list | tuple):
        return type(value)(_each(function, own) for own in value)
    return function(value)


def _writable(tensor):
    """An empty tensor may be an output, which the operator resizes."""
    if tensor.device.type == "toy" and not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    return _on_host(tensor)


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
