// Random signs and Hadamard transforms. A block takes a run, in shared memory if it fits.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

template <class Real>
NUQ_KERNEL rotate(const __grid_constant__ nuq_rotation job, const Real* x, Real* out) {
  constexpr int kHeld = (32 << 10) / sizeof(Real);
  __shared__ Real held[kHeld];
  const uint64_t key = *job.seed;
  for (int64_t run = blockIdx.x; run * job.run < job.size; run += gridDim.x) {
    const RotatedRun parts(job, run);
    Real* values = parts.length <= kHeld ? held : out + parts.begin;
    const auto each = [](int64_t count, auto body) {
      for (int64_t i = threadIdx.x; i < count; i += kThreads) body(i);
      __syncthreads();
    };
    each(parts.length, [&](int64_t i) { values[i] = x[parts.begin + i]; });
    for (int turn = 0; turn < parts.passes; ++turn) {
      const int pass = job.inverse ? parts.passes - 1 - turn : turn;
      const int64_t first = parts.first(pass);
      Real* part = values + (first - parts.begin);
      const auto flip = [&](int64_t i) {
        const uint32_t word = sign_word(key, first, pass, static_cast<uint32_t>(i / kSignsInWord));
        if (word >> i % kSignsInWord & 1) part[i] = -part[i];
      };
      const Real norm = hadamard_norm<Real>(parts.width);
      each(parts.width, [&](int64_t i) {
        part[i] *= norm;
        if (!job.inverse) flip(i);
      });
      for (int64_t gap = 1; gap < parts.width; gap *= 2) {
        each(parts.width / 2, [&](int64_t pair) {
          Real* at = part + 2 * pair - (pair & (gap - 1));
          const Real a = at[0], b = at[gap];
          at[0] = a + b, at[gap] = a - b;
        });
      }
      if (job.inverse) each(parts.width, flip);
    }
    each(parts.length, [&](int64_t i) { out[parts.begin + i] = values[i]; });
  }
}

}  // namespace nuq
