// Takes rows into the basis of a packed matrix, or back. A thread has two neighbouring values, so a
// warp holds all that the widest transform mixes.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

constexpr int kStrip = 2 * kThreads;
static_assert(kWidestBasis <= 2 * kWarp);

template <class Stored>
__device__ __forceinline__ float as_stored(float value) {
  Stored stored;
  narrow(value, stored);
  return widen(stored);
}

__device__ __forceinline__ float scale_of_column(const nuq_basis& job, int64_t column) {
  const auto* scales = static_cast<const BFloat16*>(job.column_scale);
  return scales && column < job.columns ? widen(scales[column]) : 1;
}

// Divided by this, the largest scaled value of a row lies below 2^12. No transform can then take it
// beyond float16, and small values keep their digits. The whole block must call it.
template <class Stored>
__device__ __forceinline__ float gain_of_row(const nuq_basis& job, const Stored* row) {
  float reach = 0;
  for (int64_t column = threadIdx.x; column < job.columns; column += kThreads) {
    reach = greater(fabsf(widen(row[column]) * scale_of_column(job, column)), reach);
  }
  reach = reduce_block(reach, [](float a, float b) { return greater(a, b); });
  return reach > 0x1p-100f && reach < INFINITY ? without_mantissa(reach) * 0x1p-11f : 1;
}

// The whole warp must call it.
__device__ __forceinline__ void transform(float (&pair)[2], int width, float norm) {
  const float a = pair[0] * norm, b = pair[1] * norm;
  pair[0] = a + b, pair[1] = a - b;
  for (int lanes = 1; 2 * lanes < width; lanes *= 2) {
    for (float& own : pair) {
      const float other = __shfl_xor_sync(kWholeWarp, own, lanes);
      own = threadIdx.x & lanes ? other - own : own + other;
    }
  }
}

// A block takes one strip of a row at a time.
template <class Stored>
NUQ_KERNEL change_basis(const __grid_constant__ nuq_basis job,
                        const __grid_constant__ Divisor strips, float norm, const Stored* x,
                        Stored* out) {
  const int width = static_cast<int>(job.width);
  for (int64_t strip = blockIdx.x; strip < job.rows * strips.value; strip += gridDim.x) {
    const int64_t row = strips.quotient(strip), start = row * job.columns;
    const int64_t column = (strip - row * strips.value) * kStrip + 2 * threadIdx.x;
    const float gain = job.gains ? gain_of_row(job, x + start) : 1;
    if (job.gains && column == 0) job.gains[row] = gain;
    float pair[2];
    for (int i = 0; i < 2; ++i) {
      pair[i] = column + i < job.columns ? widen(x[start + column + i]) : 0;
    }
    if (width > 1 && job.back) transform(pair, width, norm);
    for (int i = 0; i < 2; ++i) {
      const float scale = scale_of_column(job, column + i) / gain;
      pair[i] = as_stored<Stored>(as_stored<Stored>(pair[i]) * scale);
    }
    if (width > 1 && !job.back) transform(pair, width, norm);
    for (int i = 0; i < 2; ++i) {
      if (column + i < job.columns) narrow(pair[i], out[start + column + i]);
    }
  }
}

}  // namespace nuq
