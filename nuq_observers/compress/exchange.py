"""Averages a vector over the ranks, by messages."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers import ops
from nuq_observers.compress.base import Compressor, decode, is_reducible
from nuq_observers.compress.channel import Channel
from nuq_observers.compress.message import Message
from nuq_observers.formats import compute_dtype

# Shards start on multiples of this, so that with the usual sizes only the last has a short bucket.
_SHARD_STEP = 1024


class Exchange:
    """Its calls block, and every rank of the group must make them in the same order.

    Attributes:
        bytes_sent: what this rank has handed to the others.
    """

    def __init__(self, compressor: Compressor, group: Any) -> None:
        self.compressor, self.channel, self.bytes_sent = compressor, Channel(group), 0
        self.rank, self.world = self.channel.rank, self.channel.world
        # Between two ranks, shards would send as much, and round twice.
        self._has_shards = is_reducible(compressor) and self.world > 2

    def anywhere(self, flags: Tensor) -> Tensor:
        """Whether any rank has set each flag. Each merges a share, so traffic stays bounded."""
        shares = F.pad(flags.to(torch.uint8), (0, -len(flags) % (8 * self.world)))
        merged = self._swap_bits(shares).view(self.world, -1).amax(0)
        return self._swap_bits(merged.repeat(self.world))[: len(flags)].bool()

    def is_stable(self, x: Tensor) -> bool:
        """Whether rounding adds less than `x` holds, so that a residual that is fed back fades."""
        return (1 + self.compressor.expected_variance(x)) ** (1 + self._has_shards) < 2

    def average(
        self, x: Tensor, dtype: torch.dtype, generator: torch.Generator, feedback: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The mean of every rank's `x`, the same on all. With `feedback`, also what this one owes.

        `x` and the results are in the compute dtype, and the messages in `dtype`.
        """
        if self._has_shards:
            return self._by_shards(x, dtype, generator, feedback)
        own = self.compressor.compress(x.to(dtype), generator)
        mean, owed = torch.zeros_like(x), None
        for rank, message in enumerate(self._swap([own] * self.world, len(x))):
            values = self._open(message, rank, len(x), dtype)
            if feedback and rank == self.rank:
                owed = x - values
            mean.add_(values.div_(self.world))
        return mean, owed

    def _by_shards(
        self, x: Tensor, dtype: torch.dtype, generator: torch.Generator, feedback: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each rank averages one shard, and compresses that again for all."""
        step = _SHARD_STEP if len(x) >= 16 * _SHARD_STEP * self.world else 1
        edges = [len(x) * rank // self.world // step * step for rank in range(1, self.world)]
        shards = x.tensor_split(edges)
        sent = [
            None if rank == self.rank else self.compressor.compress(shard.to(dtype), generator)
            for rank, shard in enumerate(shards)
        ]
        mean = shards[self.rank] / self.world
        for rank, message in enumerate(self._swap(sent, len(x))):
            if rank != self.rank:
                mean.add_(self._open(message, rank, len(mean), dtype).div_(self.world))

        own = self.compressor.compress(mean.to(dtype), generator)
        means = [
            self._open(message, rank, len(shards[rank]), dtype)
            for rank, message in enumerate(self._swap([own] * self.world, len(x)))
        ]
        if not feedback:
            return torch.cat(means), None
        # This rank's own shard was not rounded, which leaves its place to the mean's error.
        owed = [
            (mean - means[self.rank]) * self.world
            if message is None
            else shard - decode(self.compressor, message, x.dtype)
            for shard, message in zip(shards, sent, strict=True)
        ]
        return torch.cat(means), torch.cat(owed)

    def _swap_bits(self, bits: Tensor) -> Tensor:
        own = ops.pack(bits, 1)
        self.channel.all_to_all(others := torch.empty_like(own), own)
        self.bytes_sent += len(own) // self.world * (self.world - 1)
        return ops.unpack(others, 1, len(bits))

    def _swap(self, messages: list[Any], count: int) -> list[Any]:
        """Sends each rank its message, and returns theirs. Lengths go first, as they may vary."""
        parts = [m.to_tensor() for rank, m in enumerate(messages) if rank != self.rank]
        if not parts:
            return messages
        lengths = [0 if rank == self.rank else m.nbytes for rank, m in enumerate(messages)]
        announced = torch.tensor(lengths, device=parts[0].device)
        self.channel.all_to_all(expected := torch.empty_like(announced), announced)
        incoming = expected.tolist()
        if not 0 <= min(incoming) <= max(incoming) <= 32 * count + 4096:
            raise ValueError(f"the ranks announce {incoming} bytes for {count} values")
        data = parts[0].new_empty(sum(incoming))
        outgoing = parts[0] if len(parts) == 1 else torch.cat(parts)
        self.channel.all_to_all(data, outgoing, incoming, lengths)
        self.bytes_sent += sum(lengths) + announced.element_size() * len(parts)
        return [
            messages[rank] if rank == self.rank else Message.from_tensor(part)
            for rank, part in enumerate(data.split(incoming))
        ]

    def _open(self, message: Message, rank: int, count: int, dtype: torch.dtype) -> Tensor:
        if (message.shape, message.dtype) != ((count,), dtype):
            raise ValueError(f"rank {rank} sent {message}, and not {count} values of {dtype}")
        return decode(self.compressor, message, compute_dtype(dtype))
