"""Every use of `torch._C`. None of it has a public form, and any release of torch may change it."""

from typing import Any

import torch

_C: Any = torch._C

# The library that exports `torch_parallel_for`.
LIBRARY_PATH: str = _C.__file__

is_jit_tracing = getattr(_C, "_is_tracing", lambda: False)  # TorchScript is on its way out.
functorch_is_active = _C._are_functorch_transforms_active
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
current_backward_pass = _C._current_graph_task_id  # It is -1 outside of one.
current_node = _C._current_autograd_node
next_node_number = _C._autograd._get_sequence_nr
saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks
has_forward_gradients = _C._is_fwd_grad_enabled
subclasses_disabled = _C.DisableTorchFunctionSubclass
shares_memory = _C._is_alias_of
lazy_clone, is_copy_on_write = torch._lazy_clone, _C._is_cow_tensor


def number_of(node: Any) -> int:
    return node._sequence_nr()


def cuda_stream(device_index: int) -> int:
    """The current stream's handle, without the cost of making a `torch.cuda.Stream`."""
    return _C._cuda_getCurrentRawStream(device_index)
