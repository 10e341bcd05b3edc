"""A place for tensors that have to wait, however many they are."""

import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from nuq_observers._support import memory
from nuq_observers._support.devices import host_bytes


class Shelf:
    """Keeps tensors on their device while there is room, then on the host, and then on the disk.

    Attributes:
        room: the bytes that it may still take on the device. A tensor frees its own as it goes.
        folder: for the files, which lose their names at once. None is the temporary folder.
    """

    def __init__(self, room: float, folder: Path | None = None) -> None:
        self.room, self.folder, self._host_room = room, folder, memory.default_budget(None)

    def put(self, tensor: Tensor) -> Tensor:
        """The same values, wherever they fit."""
        if tensor.nbytes <= max(self.room, 0):
            return self._counted(tensor.detach(), "room")
        if not tensor.is_cpu and tensor.nbytes <= self._host_room:
            return self._counted(tensor.detach().cpu(), "_host_room")
        return self._mapped(tensor.detach().cpu())

    def _counted(self, tensor: Tensor, room: str) -> Tensor:
        def add(size: int) -> None:
            vars(self)[room] += size

        add(-tensor.nbytes)
        weakref.finalize(tensor, add, tensor.nbytes)
        return tensor

    def _mapped(self, tensor: Tensor) -> Tensor:
        """Its pages stay in memory for as long as the system can spare them."""
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        ordered = tensor.permute(order)
        try:
            with tempfile.NamedTemporaryFile(prefix=".nuq-", dir=self.folder) as file:
                file.write(host_bytes(ordered))  # Through the map, a full disk would be a crash.
                file.flush()
                flat = torch.from_file(
                    file.name, True, tensor.numel(), dtype=tensor.dtype, device="cpu"
                )
        except OSError as error:
            place = self.folder or tempfile.gettempdir()
            raise OSError(f"cannot put what exceeds the memory into {place}: {error}") from error
        return flat.view(ordered.shape).movedim(list(range(tensor.dim())), order)
