"""What seals rely on torch for. On the CPU it marks memory as it does on a GPU."""

import pytest
import torch

from nuq_observers._support import torch_c

WRITES = {
    "data": lambda x: x.data.lerp_(torch.ones(4), 0.5),
    "foreach": lambda x: torch._foreach_copy_([x.data], [torch.ones(4)]),
    "a view": lambda x: x.data[1:].zero_(),
    "out": lambda x: torch.add(x, 1, out=x.data),
    "other memory": lambda x: setattr(x, "data", torch.ones(4)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_the_version_misses_takes_the_mark_off(write):
    torch_c.lazy_clone(x := torch.zeros(4))
    assert (x + x.clone()).sum() == 0 and torch_c.is_copy_on_write(x)
    WRITES[write](x)
    assert x._version == 0 and not torch_c.is_copy_on_write(x)
