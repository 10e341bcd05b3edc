"""How long the work will take. Small stand-ins are timed on the device, and no weight is read."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nuq_observers.adapters.hf.sampling import Request
from nuq_observers.adapters.hf.text import BATCH_TOKENS
from nuq_observers.calibrate.pipeline import Job
from nuq_observers.cli.footprint import Shape
from nuq_observers.cli.models import Way
from nuq_observers.model.rules import Rules
from nuq_observers.storage import shards

_UNIT = 64  # The stand-ins' widths are multiples of it, which suits every format.
_TRIVIAL = 2**20  # With fewer weights, the timing would take as long as the work.
_GLANCE, _LONG_ENOUGH = 0.1, 1.0  # Seconds: for one operator, and for one stand-in.
_MOST_BATCHES, _MOST_TOKENS, _WIDEST = 16, 2**16, 2048
_PRODUCTS = "mm", "addmm", "bmm", "baddbmm"


class Timer:
    """Each public method gives seconds. With `is_unseen`, nobody reads them, and none are timed."""

    def __init__(self, shape: Shape, device: torch.device, is_unseen: bool) -> None:
        self.shape, self.device = shape, device
        self.is_trivial = is_unseen or shape.weights < _TRIVIAL

    def sampling(self, request: Request, way: Way) -> float:
        if self.is_trivial:
            return 1.0
        shape, dtype = self.shape, way.widest
        rows = request.rows(shape.config, dtype)
        # Half way through, a step copies each block's keys and values, and attends to them.
        heads, logits = max(shape.hidden // _UNIT, 1), self._random(rows, shape.vocabulary)
        cache = self._random(rows, heads, request.window // 2, _UNIT).to(dtype)
        empty = self._stand_in(_UNIT, dtype).to(self.device)
        ids = torch.zeros(rows, 1, dtype=torch.int64, device=self.device)
        block = self._each(lambda: (cache[:, :, :1] @ cache.mT).softmax(-1) @ cache)
        block *= shape.cached / shape.hidden
        block += self._each(cache.clone) * 2 * shape.cached / shape.hidden
        block += self._each(lambda: empty.model(ids))  # Python's share.
        step = shape.blocks * block + self._each(lambda: logits.softmax(1).cumsum(1).argmax(1))
        step += self._forward(rows, dtype) + (self._copying(dtype) if way.streams else 0)
        return step * request.window * math.ceil(request.tokens / request.window / rows)

    def evaluating(self, tokens: int, dtype: torch.dtype) -> float:
        if self.is_trivial:
            return 1.0
        logits = self._random(_UNIT, self.shape.vocabulary)
        each = self._each(lambda: logits.log_softmax(1).exp().argmax(1)) / _UNIT
        return 2 * tokens * (each + self._forward(BATCH_TOKENS, dtype) / BATCH_TOKENS)

    def loading(self, dtype: torch.dtype) -> float:
        """With the checksum by which a later run knows the model."""
        part = torch.zeros(2**16 if self.is_trivial else 2**22, dtype=dtype)
        each = self._once(lambda: shards.digest([part.clone()])) / len(part)
        return each * self.shape.weights

    def quantizing(self, job: Job, tokens: int, dtype: torch.dtype) -> float:
        """Runs the job on one block, ever wider and with ever more tokens, and extrapolates.

        Products and factorisations grow with the cube of that scale, so they are counted, and
        charged at the speed of a large product. The rest is a constant, plus a share per weight.
        """
        if self.is_trivial:
            return 1.0
        shape, timed = self.shape, min(tokens, _MOST_TOKENS)
        job = dataclasses.replace(job, rules=Rules.of(job.rules.default, "lm_head"), progress=False)
        self._trial(job, _UNIT, timed, dtype)[1]()  # The first run of anything is slow.
        width, trials = _UNIT, list[tuple[int, float]]()
        while len(trials) < 2 or (
            trials[-1][1] < _LONG_ENOUGH and width <= min(shape.hidden, _WIDEST)
        ):
            weights, run = self._trial(job, width, timed, dtype)
            trials.append((weights, self._once(run)))
            width *= 2
        with _Operations() as operations:
            run()
        cubic = sum(count * self._per_operation(own) for own, count in operations.counts.items())
        (fewer, before), (weights, last) = trials[-2:]
        rest = max(last - cubic, 0)
        growth = rest - (before - cubic * fewer / weights / 2)
        constant = min(max(rest - growth * weights / (weights - fewer), 0), rest * 0.9)
        scaled = (rest - constant + cubic * shape.hidden / (width / 2)) * shape.chosen / weights
        return (shape.blocks * constant + scaled) * tokens / timed

    def _trial(self, job: Job, width: int, tokens: int, dtype: torch.dtype) -> tuple[int, Any]:
        """The weights of a stand-in, and what quantizes it."""
        model = self._stand_in(width, dtype).to("cpu" if job.device else self.device)
        count = min(math.ceil(tokens / BATCH_TOKENS), _MOST_BATCHES)
        each = max(tokens * width // self.shape.hidden // count, 2)
        size = count, (rows := math.ceil(each / BATCH_TOKENS)), each // rows
        batches = [{"input_ids": ids} for ids in torch.randint(model.config.vocab_size, size)]

        def run() -> None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would speak of the stand-in.
                job.run(model, batches)

        return sum(p.numel() for p in model.model.layers.parameters()), run

    def _stand_in(self, width: int, dtype: torch.dtype) -> Any:
        """One block in the model's proportions, with one block's share of the vocabulary."""
        shape, heads = self.shape, 4

        def scaled(size: float) -> int:
            return max(round(size * width / shape.hidden / _UNIT), 1) * _UNIT

        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=scaled(shape.inner),
            vocab_size=scaled(shape.vocabulary / shape.blocks),
            num_hidden_layers=1,
            num_attention_heads=heads,
            num_key_value_heads=min(
                (1, 2, 4), key=lambda n: abs(n / heads * shape.hidden - shape.cached)
            ),
        )
        return transformers.LlamaForCausalLM(config).to(dtype).eval()

    def _forward(self, rows: int, dtype: torch.dtype) -> float:
        """The products of one pass through the model."""
        columns = min(self.shape.hidden, _WIDEST)
        x, weight = (self._random(n, columns).to(dtype) for n in (rows, 2**23 // columns))
        return self._each(lambda: x @ weight.T) * self.shape.weights / weight.numel()

    def _copying(self, dtype: torch.dtype) -> float:
        part = torch.zeros(2**24, dtype=dtype)
        return self._each(lambda: part.to(self.device)) * self.shape.weights / len(part)

    def _per_operation(self, dtype: torch.dtype) -> float:
        side = 1024 if self.device.type == "cpu" else 4096
        square = self._random(side, side).to(dtype)
        return self._each(lambda: square @ square) / side**3

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device)

    @torch.no_grad()
    def _each(self, work: Callable[[], object]) -> float:
        """The mean, since other programs will slow the real work too."""
        self._once(work)
        times = [self._once(work)]
        while sum(times) < _GLANCE:
            times.append(self._once(work))
        return sum(times) / len(times)

    def _once(self, work: Callable[[], object]) -> float:
        self._random(1).item()  # It waits for the device.
        start = time.perf_counter()
        work()
        self._random(1).item()
        return time.perf_counter() - start


class _Operations(TorchDispatchMode):
    """Counts the multiplications of products and of linear algebra, for each dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[torch.dtype, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, count = func.overloadpacket.__name__.rstrip("_"), 0
        matrices = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() > 1]
        if name in _PRODUCTS:
            count = matrices[-2].numel() * matrices[-1].shape[-1]
        elif matrices and any(word in name for word in ("cholesky", "solve", "inv", "eigh")):
            count = matrices[-1].numel() * min(matrix.shape[-2] for matrix in matrices) // 2
        if count:
            self.counts[matrices[-1].dtype] = self.counts.get(matrices[-1].dtype, 0) + count
        return func(*args, **(kwargs or {}))
