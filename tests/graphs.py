"""Random integer models, built from operators directly, which reach what no traced network does."""

import dataclasses
import math
import random

import torch

from nuq_observers import levels, ops
from nuq_observers.formats import code_bits
from nuq_observers.integer import IntegerModel, operators
from nuq_observers.integer.operators import Requantizer, Window
from nuq_observers.integer.operators.base import look_up
from nuq_observers.integer.tables import Table

SAMPLES = 6


class Builder:
    """Each method adds an operator that reads tensor `x`. Its codes on `inputs` vary."""

    def __init__(self, seed, is_wide=False, is_older=False):
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.is_wide, self.is_older = is_wide, is_older
        self.tables, self.codes, self.operators = [], [], []

    def input(self, shape):
        self.tables.append(table := self.table())
        self.codes.append(self.integers(0, len(table) - 1, SAMPLES, *shape).byte())

    def model(self, outputs):
        count, tables = len(self.codes) - len(self.operators), self.tables
        inputs = [(self.shape(n), Table(tables[n], 1.0)) for n in range(count)]
        return IntegerModel(inputs, self.operators, [(n, Table(tables[n], 1.0)) for n in outputs])

    def shape(self, x):
        return tuple(self.codes[x].shape[1:])

    def integers(self, low, high, *shape):
        return torch.randint(low, high + 1, shape, generator=self.generator)

    def table(self, can_be_wide=True):
        count = self.rng.choice([2, 3, 4, 7, 15, 16, 16, 32, 255, 256])
        kind = self.rng.choice(["even", "even", "random", "apot"])
        if self.is_wide and can_be_wide and self.rng.random() < 0.5:
            return torch.tensor([-(2**16), -4096, -3, 0, 1, 16, 40000, 2**16])
        if kind == "apot":
            return levels.integers(levels.apot(self.rng.choice([3, 4, 6])))
        if kind == "even":
            return (torch.arange(count) - self.rng.randrange(count)) * self.rng.choice([1, 1, 3])
        return torch.randperm(300, generator=self.generator)[:count].sort().values - 100

    def add(self, cls, inputs, shape, *fields, table=None):
        op = cls(f"{cls.__name__}{len(self.operators)}", tuple(inputs), tuple(shape), *fields)
        self.operators.append(op)
        self.tables.append(self.tables[inputs[0]] if table is None else table)
        self.codes.append(op.run(*(self.codes[x] for x in inputs)))

    def accumulate(self, cls, inputs, shape, axis, *fields, rows=None, tables=None):
        tables, out = tables or tuple(self.tables[x] for x in inputs), self.table()
        op = cls("", tuple(inputs), shape, tables, axis, None, *fields)
        values = (look_up(t, self.codes[x]).int() for t, x in zip(tables, inputs, strict=True))
        rows = rows or self.rng.choice([1, shape[axis]])
        sums = op.sums(*values).reshape(SAMPLES, *shape).movedim(axis + 1, 0).reshape(rows, -1)
        low, high = sums.double().aminmax(dim=1)
        # A simple fraction would put many sums on the very middle of two levels.
        step = (out[-1] - out[0]) / (high - low + 1) * self.integers(8, 16, rows) / math.e**2
        step *= self.integers(0, 3, rows).clamp(max=1) * 2 - 1
        bias = (out.double().mean() / step - (low + high) / 2).round()
        ends = out[[0, -1]].double() * self.integers(5, 10, self.rng.choice([1, rows]), 2) / 10
        op.requantizer = Requantizer.of(bias, step, ends.sort().values, Table(out, 1.0))
        if self.is_older:
            signs, thresholds = op.thresholds()
            op.requantizer = Requantizer.comparing(signs, thresholds)
        fields = [getattr(op, field.name) for field in dataclasses.fields(op)][3:]
        self.add(cls, inputs, shape, *fields, table=out)

    def windows(self, lengths, spacings=(1,)):
        choice, windows, counts = self.rng.choice, [], []
        for length in lengths:
            size, spacing = choice([1, 2, 3, 3, 5]), choice(spacings)
            window = Window(size, choice([1, 1, 2]), choice([1, 1, 2]), choice([0, size // 2]))
            windows.append(window := window._replace(spacing=spacing))
            room = window.spaced(length) + 2 * window.padding - window.span(1)
            counts.append(min(max(room // window.stride + 1, 1), 12))
        return tuple(windows), counts

    def product(self, x, shape, axis, columns, groups, windows):
        table = self.table(can_be_wide=self.tables[x].abs().max() < 200 and columns < 100)
        codes = self.integers(0, len(table) - 1, shape[axis], columns).byte()
        fields = ops.pack(codes, code_bits(len(table))), table, columns, groups, windows
        self.accumulate(operators.Product, [x], shape, axis, *fields, rows=shape[axis])

    def convolution(self, x):
        channels, *lengths = self.shape(x)
        if len(lengths) not in (1, 2):
            return self.linear(x)
        groups = self.rng.choice([1, 1, channels, channels, 2 - channels % 2])
        windows, counts = self.windows(lengths, (1, 1, 1, 2, 3))
        if self.rng.random() < 0.3:
            windows, counts = (Window(),) * len(lengths), lengths
        outputs = self.rng.choice([channels, groups * self.rng.randint(1, max(8 // groups, 2))])
        columns = channels // groups * math.prod(window.size for window in windows)
        return self.product(x, (outputs, *counts), 0, columns, groups, windows)

    def linear(self, x):
        *rows, columns = self.shape(x)
        self.product(x, (*rows, self.rng.randint(3, 9)), len(rows), columns, 1, ())

    def partner(self, x):
        """A tensor that broadcasts to `x`."""
        if self.rng.random() < 0.5:
            shape = [self.rng.choice([1, size]) for size in self.shape(x)]
            self.add(operators.Select, [x], shape, tuple(map(torch.arange, shape)), 0)
        else:
            self.lookup(x, parts=1)
        return len(self.codes) - 1

    def sum(self, x):
        inputs, shape = [x, self.partner(x)][: self.rng.choice([1, 2, 2])], self.shape(x)
        axis = self.rng.randrange(len(shape))
        factors = tuple(self.integers(-99, 99, shape[axis]) for _ in inputs)
        factors = self.rng.choice([(), factors])
        self.accumulate(operators.Sum, inputs[::-1], shape, axis, factors)

    def multiply(self, x):
        other, shape = self.partner(x), self.shape(x)
        tables = self.tables[x], self.tables[other].clamp(-999, 999)
        axis = self.rng.randrange(len(shape))
        self.accumulate(operators.Multiply, [x, other], shape, axis, tables=tables)

    def average(self, x):
        shape, spans = self.shape(x), []
        for length in (1, *shape)[-2:]:
            firsts = self.integers(0, length - 1, self.rng.randint(1, length))
            ends = (firsts + self.integers(1, 4, len(firsts))).clamp(max=length)
            spans.append(torch.stack([firsts, ends, self.integers(1, 2, len(firsts))], 1))
        shape = (*shape[:-2], *map(len, spans))[-len(shape) :]
        if self.rng.random() < 0.3:
            shape = (math.prod(shape),)
        axis = self.rng.randrange(len(shape))
        self.accumulate(operators.AveragePool, [x], shape, axis, tuple(spans))

    def softmax(self, x):
        shape, span = self.shape(x), min(int(self.tables[x].diff().sum()), 500)
        powers = (torch.linspace(0, -4, span).exp() * 2**15).long()
        self.accumulate(
            operators.Softmax, [x], shape, self.rng.randrange(len(shape)), powers, rows=1
        )

    def max_pool(self, x):
        shape = self.shape(x)
        dims = self.rng.randint(1, min(len(shape), 2))
        windows, counts = self.windows(shape[-dims:])
        self.add(operators.MaxPool, [x], (*shape[:-dims], *counts), windows)

    def lookup(self, x, parts=None):
        shape, out, parts = list(self.shape(x)), self.table(), parts or self.rng.randint(1, 2)
        axis, count = self.rng.randrange(len(shape)), len(self.tables[x])
        sizes = (self.rng.choice([(count,), (shape[axis], count)]) for _ in range(parts))
        tables = tuple(self.integers(0, len(out) - 1, *size) for size in sizes)
        tables[0].view(-1)[:2] = torch.tensor([0, len(out) - 1])
        shape[axis] *= parts
        self.add(operators.Lookup, [x] * parts, shape, tables, axis, len(out), table=out)

    def select(self, x):
        is_slice = self.rng.random() < 0.5
        indices = tuple(
            torch.arange(self.rng.randrange(size) // 2, size, self.rng.choice([1, 1, 2]))
            if is_slice or self.rng.random() < 0.5
            else self.integers(-1, size - 1, min(size + 2, 12))
            for size in self.shape(x)
        )
        fill = self.rng.randrange(len(self.tables[x]))
        self.add(operators.Select, [x], map(len, indices), indices, fill)

    def permute(self, x):
        order = self.rng.sample(range(len(self.shape(x))), len(self.shape(x)))
        self.add(operators.Permute, [x], [self.shape(x)[dim] for dim in order], tuple(order))

    def reshape(self, x):
        first, *others = self.shape(x)
        rest = math.prod(others)
        shapes = (first, rest), (first, rest, 1), (rest, 1, first), (1, first, *others)[-4:]
        self.add(operators.Reshape, [x], self.rng.choice(shapes))


KINDS = (
    *("convolution", "convolution", "convolution", "linear", "sum", "multiply", "average"),
    *("softmax", "max_pool", "lookup", "select", "permute", "reshape"),
)


def random_model(seed, kinds=KINDS, chains=3, length=4, **options):
    """A model with an input and an output for each chain, and a batch of codes for each input."""
    builder, outputs = Builder(seed, **options), []
    for _ in range(chains):
        sizes = builder.rng.choice([4, 6, 7]), builder.rng.randint(5, 9), builder.rng.randint(5, 9)
        builder.input(sizes[: builder.rng.choice([2, 3, 3])])
    for x in range(chains):
        for kind in builder.rng.choices(kinds, k=length):
            getattr(builder, kind)(x)
            x = len(builder.codes) - 1
        outputs.append(x)
    return builder.model(outputs), builder.codes[:chains]
