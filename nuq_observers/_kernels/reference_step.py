"""A training step and its gradients, in plain PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers._kernels import reference, step
from nuq_observers._kernels.reference_product import Products
from nuq_observers._kernels.step import Prepared, Step
from nuq_observers._support.devices import widest_dtype
from nuq_observers._support.tracing import is_capturing
from nuq_observers.formats import Blocks, scales


class Kernels(Products):
    """All that a backend does. The gradients' sums may differ between them in their last bits."""

    def step(self, x: Tensor, blocks: Blocks, job: Step) -> tuple[Tensor, Tensor, Tensor]:
        return self.prepare_step(x.dtype, blocks, job)(x, job.seed)

    def prepare_step(self, dtype: torch.dtype, blocks: Blocks, job: Step) -> Prepared:
        """It holds for as long as the job's tensors stay where they are in memory."""
        return lambda x, seed: self._step(x, blocks, job._replace(seed=seed))

    def _step(self, x: Tensor, blocks: Blocks, job: Step) -> tuple[Tensor, Tensor, Tensor]:
        if is_capturing(x):  # It reads the number of levels, and of batches, on the host.
            raise RuntimeError(
                "a CUDA graph can capture a FakeQuantize only with the native CUDA kernels, and "
                "this one runs on the PyTorch reference. A converted model can be captured."
            )
        levels = fitted = _without_padding(job.levels)
        slopes = torch.zeros_like(fitted)
        if job.log_gaps is not None:
            levels, usable = step.learned_levels(fitted, job.log_gaps)
            slopes = _slopes(fitted, job.log_gaps).where(usable, 0)
        scale = self.step_scale(x, blocks, job)
        if job.sample is not None and job.counts is not None:
            self._sample(x, blocks, job.sample, job.counts)
        out = x.new_empty(0)
        if job.rounds:
            out = self.fake_quantize(x, levels, scale, blocks, job.seed)
        spare = job.levels.shape[-1] - levels.shape[-1]
        padded = torch.cat([levels, levels[..., -1:].expand(*levels.shape[:-1], spare)], -1)
        return out, torch.stack([padded, F.pad(slopes, (0, spare))]), scale

    def step_scale(self, x: Tensor, blocks: Blocks, job: Step) -> Tensor:
        if job.rule == step.GIVEN:
            assert job.scale is not None
            return scales.round_scale(step.gained(job.scale, job.log_gain), job.scale_dtype)
        levels = job.levels
        if job.log_gaps is not None:
            levels, _ = step.learned_levels(_without_padding(levels), job.log_gaps)
        return step.measured_scale(job, *self.block_range(x, blocks), levels, blocks)

    def step_gradients(
        self,
        x: Tensor,
        gradient: Tensor,
        blocks: Blocks,
        tables: Tensor,
        scale: Tensor,
        seed: Tensor | None,
        masks: bool,
        gain_count: int,
        of_gaps: bool,
        values_each: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Those of `x` if it `masks`, of the gains, and of the gaps. The unwanted are empty."""
        levels, wide = _without_padding(tables[0]), widest_dtype(x.device)
        masked = self.mask_gradient(gradient, x, levels, scale, blocks) if masks else x.new_empty(0)
        gains, gaps = tables.new_empty(0), tables.new_empty(0)
        if gain_count or of_gaps:
            codes, incoming = self.encode(x, levels, scale, blocks, seed), gradient.to(wide)
        if gain_count:
            scaled = reference.divide(x, scale, blocks).nan_to_num(0, 0, 0)
            terms = incoming * reference.look_up(levels, codes, blocks) - masked.to(wide) * scaled
            total = blocks.gather(terms, 0).sum(-1) * scale
            total = total.sum() if gain_count == 1 else total
            factor = step.lsq_factor(levels, scale, blocks, gain_count, values_each)
            gains = (total * factor).float().flatten()
        if of_gaps:
            indices = reference.flat_codes(tables[0], codes, blocks).flatten()
            terms = (incoming * blocks.spread(scale)).flatten()
            sums = terms.new_zeros(tables[0].numel()).index_add_(0, indices, terms)
            sums, slopes = sums.view_as(tables[0]), tables[1][..., :-1]
            below, above = sums.cumsum(-1)[..., :-1], sums.flip(-1).cumsum(-1).flip(-1)[..., 1:]
            gaps = (slopes * torch.where(slopes < 0, below, above)).where(slopes != 0, 0)
            gaps = gaps.float().flatten()
        return masked, gains, gaps

    def _sample(self, x: Tensor, blocks: Blocks, sample: Tensor, counts: Tensor) -> None:
        (slots, rows, _), (row, run), batch = sample.shape, step.runs(blocks), int(counts[0])
        width, run_count = sample.shape[2] - step.SAMPLE_HEADER, step.run_count(blocks)
        lines = x.view(-1, row)
        lows, highs = map(torch.flatten, self.block_range(lines, Blocks(lines.shape, None, run)))
        low, high = (
            F.pad(ends, (0, -run_count % rows), value=empty).view(-1, rows)
            for ends, empty in ((lows, math.inf), (highs, -math.inf))
        )
        low, high = low.amin(0), high.amax(0)
        number, places = torch.arange(rows, device=x.device), torch.arange(width, device=x.device)
        if not blocks.has_groups:
            rounds = x.numel() // (run * rows)
            length = rounds * run + (x.numel() - (rounds * rows + number) * run).clamp(0, run)
            own_low, own_high, share = low, high, torch.ones_like(low)
            picks = _pick(places, width, length[:, None], batch, number[:, None])
            picks = (picks // run * rows + number[:, None]) * run + picks % run
        else:
            exists, each = number < run_count, -(-row // run)
            chosen = _pick(number, rows, number.new_tensor(run_count), batch, rows).where(exists, 0)
            length = (row - chosen % each * run).clamp(max=run) * exists
            own_low, own_high = lows[chosen].where(exists, low), highs[chosen].where(exists, high)
            share = (torch.full_like(low, run_count).float() / rows).clamp(min=1)
            picks = _pick(places, width, length[:, None], batch, number[:, None])
            picks = picks + (chosen // each * row + chosen % each * run)[:, None]
        present = places < length[:, None]
        values = x.flatten()[picks.where(present, 0)]
        values = values.float().where(present & reference.is_ordinary(values), step.MISSING)
        slot = sample[batch % slots]
        if batch >= slots:  # The slot's range must not be lost.
            low, high = low.float().minimum(slot[:, 0]), high.float().maximum(slot[:, 1])
        header = [part.float() for part in (low, high, own_low, own_high, length, share)]
        slot.copy_(torch.cat([torch.stack(header, 1), values], 1))
        counts[0] += 1
        counts[1] += (~reference.is_ordinary(x)).sum()


def _without_padding(levels: Tensor) -> Tensor:
    count = 1 + int((levels < levels[..., -1:]).sum(-1).max())
    return levels[..., : max(count, 2)].contiguous()


def _slopes(fitted: Tensor, log_gaps: Tensor) -> Tensor:
    """How fast each gap's logarithm moves the levels on its side away from zero."""
    log_gaps = log_gaps[..., : fitted.shape[-1] - 1]
    gaps = fitted.to(widest_dtype(fitted.device)).diff()
    slopes = gaps + gaps * log_gaps.to(gaps.dtype).expm1()
    below = torch.arange(gaps.shape[-1], device=gaps.device) < fitted.abs().argmin(-1, True)
    slopes = torch.where(below, -slopes, slopes).where(log_gaps.abs() <= step.MOST_GROWTH, 0)
    return F.pad(slopes.float(), (0, 1))


def _pick(j: Tensor, wanted: int, length: Tensor, batch: int, row: Tensor | int) -> Tensor:
    """The `j`th of `wanted` picks among `length` items: one from each of as many equal cells."""
    begin, end = j * length // wanted, (j + 1) * length // wanted
    bits = reference.random_bits(j.new_tensor(batch * 0x9E3779B1), (row << 32) + j)
    return torch.where(length <= wanted, j, begin + (bits * (end - begin) >> 24))
