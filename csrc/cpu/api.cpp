// The C interface: checks arguments, picks the instruction set, and divides work among threads.
#include <algorithm>
#include <memory>
#include <new>

#include "cpu/kernels.h"
#include "element.h"
#include "nuq.h"

namespace nuq {
namespace {

// With less than this for each thread, waking them costs more than it saves.
constexpr int64_t kGrain = 16 * kTile;
constexpr int64_t kHistogramGrain = 64 * kTile, kMaxHistogramParts = 16;

nuq_parallel_for thread_pool = nullptr;

const Kernels* kernels_for(int isa) {
#ifdef NUQ_HAS_AVX2
  // Every processor with AVX2 has F16C too.
  if (isa == NUQ_AVX2 && __builtin_cpu_supports("avx2")) return &avx2::kKernels;
#endif
#ifdef NUQ_HAS_AVX512
  if (isa == NUQ_AVX512 && __builtin_cpu_supports("avx512f") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return &avx512::kKernels;
  }
#endif
#ifdef NUQ_HAS_NEON
  if (isa == NUQ_NEON) return &neon::kKernels;
#endif
  return isa == NUQ_GENERIC ? &generic::kKernels : nullptr;
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Body>
int parallel(int64_t count, int64_t grain, Body body) {
  if (thread_pool == nullptr || count <= grain) {
    body(0, count);
    return NUQ_OK;
  }
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  return thread_pool(0, count, grain, call, &body) == 0 ? NUQ_OK : NUQ_NO_MEMORY;
}

// Calls body(begin, end) on ranges of values that start at multiples of kTile.
template <class Body>
int parallel_values(int64_t size, Body body) {
  return parallel(ceil_div(size, kTile), kGrain / kTile, [&](int64_t first, int64_t last) {
    body(first * kTile, std::min(last * kTile, size));
  });
}

template <class... Pointers>
bool usable(int isa, const nuq_grid* grid, Pointers... pointers) {
  return kernels_for(isa) && grid && (pointers && ...) && grid->size > 0 && grid->row > 0 &&
         grid->size % grid->row == 0 && grid->run > 0 && grid->run <= grid->row &&
         grid->scale_count > 0 && grid->table_run > 0 && grid->table_count > 0 &&
         grid->dtype >= NUQ_FLOAT32 && grid->dtype <= NUQ_FLOAT64;
}

bool valid_levels(const nuq_grid& grid) {
  if (!grid.levels || grid.level_count < 2 || grid.level_count > kMaxLevels) return false;
  for (int64_t table = 0; table < grid.table_count; ++table) {
    const float* levels = grid.levels + table * grid.level_count;
    if (!isfinite(levels[0]) || !isfinite(levels[grid.level_count - 1])) return false;
    for (int64_t i = 1; i < grid.level_count; ++i) {
      if (!(levels[i - 1] < levels[i])) return false;
    }
  }
  return true;
}

// Runs a kernel that maps values through the grid's levels and scales.
template <class Kernel, class... Pointers>
int map_values(int isa, Kernel Kernels::*kernel, const nuq_grid* grid, Pointers... pointers) {
  if (!usable(isa, grid, pointers...) || !grid->scale) return NUQ_BAD_ARGUMENT;
  if (!valid_levels(*grid)) return NUQ_BAD_LEVELS;
  const Kernel run = kernels_for(isa)->*kernel;
  return parallel_values(grid->size,
                         [&](int64_t begin, int64_t end) { run(*grid, begin, end, pointers...); });
}

bool usable_codes(int isa, const uint8_t* from, int64_t count, int bits, const uint8_t* to) {
  return kernels_for(isa) && from && to && count > 0 && bits >= 1 && bits <= 8;
}

void merge(const PartialHistogram& part, nuq_histogram& into) {
  const int64_t octave_size = int64_t{2} << into.mantissa_bits;
  const int zeros = PartialHistogram::kOctaves - 1;
  for (int octave = 0; octave < zeros; ++octave) {
    if (!part.in_use[octave]) continue;
    for (int64_t i = octave * octave_size; i < (octave + 1) * octave_size; ++i) {
      into.bins[i] += part.bins[i];
    }
  }
  for (int copy = 0; part.in_use[zeros] && copy < PartialHistogram::kZeroBins; ++copy) {
    into.bins[zeros * octave_size] += part.bins[zeros * octave_size + 2 * copy];
  }
  into.left_out += part.left_out;
}

}  // namespace
}  // namespace nuq

using namespace nuq;

int nuq_abi_version(void) { return NUQ_ABI_VERSION; }

int nuq_supports(int isa) { return kernels_for(isa) != nullptr; }

void nuq_set_parallel_for(nuq_parallel_for parallel_for) { thread_pool = parallel_for; }

int nuq_fake_quantize(int isa, const nuq_grid* grid, const void* x, void* out) {
  return map_values(isa, &Kernels::fake_quantize, grid, x, out);
}

int nuq_scale_and_round(int isa, const nuq_grid* grid, int scale_dtype, const void* x, void* out) {
  if (!usable(isa, grid, x, out) || !grid->scale || grid->scale_count != run_count(*grid)) {
    return NUQ_BAD_ARGUMENT;
  }
  if (!valid_levels(*grid)) return NUQ_BAD_LEVELS;
  return parallel(grid->scale_count, ceil_div(kGrain, grid->run), [&](int64_t first, int64_t last) {
    kernels_for(isa)->scale_and_round(*grid, first, last, scale_dtype, x, out);
  });
}

int nuq_scale_from_range(int isa, const nuq_grid* grid, int scale_dtype, int cover, const void* low,
                         const void* high) {
  if (!usable(isa, grid, low, high) || !grid->scale) return NUQ_BAD_ARGUMENT;
  if (!valid_levels(*grid)) return NUQ_BAD_LEVELS;
  return parallel(grid->scale_count, kGrain, [&](int64_t first, int64_t last) {
    kernels_for(isa)->scale_from_range(*grid, first, last, scale_dtype, cover, low, high);
  });
}

int nuq_encode(int isa, const nuq_grid* grid, const void* x, uint8_t* codes) {
  return map_values(isa, &Kernels::encode, grid, x, codes);
}

int nuq_dequantize(int isa, const nuq_grid* grid, const uint8_t* packed, void* out) {
  return map_values(isa, &Kernels::dequantize, grid, packed, out);
}

int nuq_mask_gradient(int isa, const nuq_grid* grid, const void* x, const void* gradient,
                      void* out) {
  return map_values(isa, &Kernels::mask_gradient, grid, x, gradient, out);
}

int nuq_run_range(int isa, const nuq_grid* grid, const void* x, void* low, void* high) {
  if (!usable(isa, grid, x, low, high)) return NUQ_BAD_ARGUMENT;
  return parallel(run_count(*grid), ceil_div(kGrain, grid->run), [&](int64_t first, int64_t last) {
    kernels_for(isa)->run_range(*grid, first, last, x, low, high);
  });
}

int nuq_accumulate(int isa, const nuq_grid* grid, const void* x, nuq_histogram* into) {
  if (!usable(isa, grid, x, into) || !grid->scale || !into->bins || !into->scale_weight ||
      into->mantissa_bits < 5 || into->mantissa_bits > 12) {
    return NUQ_BAD_ARGUMENT;
  }
  // The parts depend on the size alone, so the sums do not depend on the number of threads.
  const int64_t tiles = ceil_div(grid->size, kTile);
  int64_t part_count = 1;
  while (part_count < kMaxHistogramParts &&
         part_count * part_count * kHistogramGrain < grid->size) {
    part_count *= 2;
  }
  const int64_t part_size = int64_t{2 * PartialHistogram::kOctaves} << into->mantissa_bits;
  const std::unique_ptr<double[]> scratch(new (std::nothrow) double[part_count * part_size]);
  if (!scratch) return NUQ_NO_MEMORY;
  PartialHistogram parts[kMaxHistogramParts] = {};
  const int status = parallel(part_count, 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      parts[i].bins = scratch.get() + i * part_size;
      const int64_t end = std::min(tiles * (i + 1) / part_count * kTile, grid->size);
      kernels_for(isa)->accumulate(*grid, tiles * i / part_count * kTile, end, x, *into, parts[i]);
    }
  });
  into->left_out = 0;
  for (int64_t i = 0; status == NUQ_OK && i < part_count; ++i) merge(parts[i], *into);
  return status;
}

int nuq_pack(int isa, const uint8_t* codes, int64_t count, int bits, uint8_t* packed) {
  if (!usable_codes(isa, codes, count, bits, packed)) return NUQ_BAD_ARGUMENT;
  return parallel_values(count, [&](int64_t begin, int64_t end) {
    kernels_for(isa)->pack(codes + begin, end - begin, bits, packed + begin / 8 * bits);
  });
}

int nuq_unpack(int isa, const uint8_t* packed, int64_t count, int bits, uint8_t* codes) {
  if (!usable_codes(isa, packed, count, bits, codes)) return NUQ_BAD_ARGUMENT;
  return parallel_values(count, [&](int64_t begin, int64_t end) {
    kernels_for(isa)->unpack(packed + begin / 8 * bits, end - begin, bits, codes + begin);
  });
}
