// Kernels that round values onto a grid, and the mask of their gradient.
#pragma once

#include "cuda/search.cuh"
#include "cuda/statistics.cuh"

namespace nuq {

// Rounds N values. Writes their codes if `out` holds bytes, and otherwise level * scale.
template <int N, class Stored, class Out>
__device__ __forceinline__ void round_pack(const Search<Stored>& search, const Stored* x,
                                           int64_t first, RealOf<Stored> scale, Out* out) {
  const auto values = load<N>(x + first);
  RealOf<Stored> scaled[N], level[N];
  int code[N];
  for (int i = 0; i < N; ++i) scaled[i] = widen(values.item[i]) / divisor(scale);
  search.choose(first, scaled, code, level);
  Pack<Out, N> result;
  for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(Out) == 1) {
      result.item[i] = static_cast<uint8_t>(code[i]);
    } else {
      narrow(keep_nan(scaled[i], saturate<Stored>(level[i] * scale)), result.item[i]);
    }
  }
  store(out + first, result);
}

template <class Stored, class Out>
NUQ_KERNEL round_values(const __grid_constant__ Grid<Stored> grid, const Stored* x, Out* out) {
  __shared__ typename Search<Stored>::Memory memory;
  const Search<Stored> search(grid, memory);
  for_each_pack(grid, [&](auto width, int64_t first, int64_t index) {
    round_pack<decltype(width)::kValue>(search, x, first, grid.scale[index], out);
  });
}

// A team reads its run twice, the second time from the cache.
template <class Stored>
NUQ_KERNEL scale_and_round(const __grid_constant__ Grid<Stored> grid, int dtype, const Stored* x,
                           Stored* out) {
  __shared__ typename Search<Stored>::Memory memory;
  const Search<Stored> search(grid, memory);
  for_each_run(grid, [&](const Run& run) {
    const auto scale = compute_scale(run, grid, x, dtype);
    for_each_pack_of(run, grid, [&](auto width, int64_t first) {
      round_pack<decltype(width)::kValue>(search, x, first, scale, out);
    });
  });
}

template <class Stored>
NUQ_KERNEL mask_gradient(const __grid_constant__ Grid<Stored> grid, const Stored* x,
                         const Stored* gradient, Stored* out) {
  using Real = RealOf<Stored>;
  for_each_pack(grid, [&](auto width, int64_t first, int64_t index) {
    constexpr int N = decltype(width)::kValue;
    const auto values = load<N>(x + first);
    auto passed = load<N>(gradient + first);
    const GradientLimits<Real> limits(grid.levels_at(first), grid.level_count);
    const Real scale = divisor(grid.scale[index]);
    for (int i = 0; i < N; ++i) {
      const Real scaled = widen(values.item[i]) / scale;
      if (limits.clip(scaled)) passed.item[i] = Stored{};
    }
    store(out + first, passed);
  });
}

}  // namespace nuq
