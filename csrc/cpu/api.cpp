// The C interface: checks arguments, and runs the kernels. A training step is in step.cpp.
#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "cpu/dispatch.h"

namespace nuq {
namespace {

constexpr int64_t kHistogramGrain = 64 * kTile, kMaxHistogramParts = 16;

const Kernels* kernels_for(int64_t isa) {
#ifdef NUQ_HAS_AVX2
  // Every processor with AVX2 and FMA has F16C too.
  if (isa == NUQ_AVX2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return &avx2::kKernels;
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

template <class... Pointers>
int check(const nuq_target* on, const nuq_grid* checked, Pointers... pointers) {
  if (!kernels_on(on) || !is_grid_with_levels(checked, pointers...)) return NUQ_BAD_ARGUMENT;
  return are_sorted(*checked, checked->levels, false) ? NUQ_OK : NUQ_BAD_LEVELS;
}

// Runs a kernel that maps values through the grid's levels and scales.
template <class Kernel, class... Pointers>
int map_values(const nuq_target* on, Kernel Kernels::* kernel, const nuq_grid* grid,
               Pointers... pointers) {
  if (const int status = check(on, grid, pointers...)) return status;
  const Kernel run = kernels_on(on)->*kernel;
  return parallel_values(grid->size,
                         [&](int64_t begin, int64_t end) { run(*grid, begin, end, pointers...); });
}

void merge(const PartialHistogram& part, const nuq_histogram& into) {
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
  *into.left_out += part.left_out;
}

}  // namespace

nuq_parallel_for thread_pool = nullptr;

const Kernels* kernels_on(const nuq_target* on) { return on ? kernels_for(on->unit) : nullptr; }

}  // namespace nuq

using namespace nuq;

int nuq_abi_version(void) { return NUQ_ABI_VERSION; }

int nuq_supports(int isa) { return kernels_for(isa) != nullptr; }

void nuq_set_parallel_for(nuq_parallel_for parallel_for) { thread_pool = parallel_for; }

int nuq_fake_quantize(const nuq_target* on, const nuq_grid* grid, const void* x, void* out) {
  return map_values(on, &Kernels::fake_quantize, grid, x, out);
}

int nuq_scale_and_round(const nuq_target* on, const nuq_grid* grid, int scale_dtype, const void* x,
                        void* out) {
  if (const int status = check(on, grid, x, out)) return status;
  if (grid->scale_count != run_count(*grid)) return NUQ_BAD_ARGUMENT;
  return parallel_runs(*grid, [&](int64_t first, int64_t last) {
    kernels_on(on)->scale_and_round(*grid, first, last, scale_dtype, x, out);
  });
}

int nuq_scale_from_range(const nuq_target* on, const nuq_grid* grid, int scale_dtype, int cover,
                         const void* low, const void* high) {
  if (const int status = check(on, grid, low, high)) return status;
  return parallel(grid->scale_count, kGrain, [&](int64_t first, int64_t last) {
    kernels_on(on)->scale_from_range(*grid, first, last, scale_dtype, cover, low, high);
  });
}

int nuq_encode(const nuq_target* on, const nuq_grid* grid, const void* x, uint8_t* codes) {
  if (const int status = check(on, grid, x, codes)) return status;
  const nuq_packing as_bytes = {0, 0, 0, codes, nullptr};
  return parallel_values(grid->size, [&](int64_t begin, int64_t end) {
    kernels_on(on)->quantize(*grid, begin, end, x, as_bytes, 8);
  });
}

int nuq_quantize(const nuq_target* on, const nuq_grid* grid, const void* x,
                 const nuq_packing* job) {
  if (!is_packing(grid, x, job)) return NUQ_BAD_ARGUMENT;
  if (const int status = check(on, grid, x)) return status;
  const int bits = bits_for(grid->level_count);
  std::atomic<bool> exceeded{false};
  const auto of_values = [&](int64_t begin, int64_t end) {
    if (kernels_on(on)->quantize(*grid, begin, end, x, *job, bits)) exceeded = true;
  };
  const auto of_runs = [&](int64_t first, int64_t last) {
    of_values(run_begin(*grid, first), run_begin(*grid, last));
  };
  const int status =
      job->computes_scales ? parallel_runs(*grid, of_runs) : parallel_values(grid->size, of_values);
  if (exceeded) *job->exceeded = 1;
  return status;
}

int nuq_dequantize(const nuq_target* on, const nuq_grid* grid, const uint8_t* packed, void* out) {
  return map_values(on, &Kernels::dequantize, grid, packed, out);
}

int nuq_mask_gradient(const nuq_target* on, const nuq_grid* grid, const void* x,
                      const void* gradient, void* out) {
  return map_values(on, &Kernels::mask_gradient, grid, x, gradient, out);
}

int nuq_run_range(const nuq_target* on, const nuq_grid* grid, const void* x, void* low,
                  void* high) {
  if (!kernels_on(on) || !is_grid(grid, x, low, high)) return NUQ_BAD_ARGUMENT;
  return parallel_runs(*grid, [&](int64_t first, int64_t last) {
    kernels_on(on)->run_range(*grid, first, last, x, low, high);
  });
}

int nuq_accumulate(const nuq_target* on, const nuq_grid* grid, const void* x,
                   const nuq_histogram* into) {
  if (!kernels_on(on) || !is_grid(grid, x) || !is_histogram(into)) return NUQ_BAD_ARGUMENT;
  // The parts depend on the size alone, so the sums do not depend on the number of threads.
  const int64_t tiles = ceil_div(grid->size, kTile);
  int64_t part_count = 1;
  while (part_count < kMaxHistogramParts &&
         part_count * part_count * kHistogramGrain < grid->size) {
    part_count *= 2;
  }
  const int64_t part_size = int64_t{PartialHistogram::kOctaves} << into->mantissa_bits;
  const std::unique_ptr<double[]> bins(new (std::nothrow) double[2 * part_count * part_size]);
  const std::unique_ptr<uint64_t[]> tallies(new (std::nothrow) uint64_t[part_count * part_size]);
  if (!bins || !tallies) return NUQ_NO_MEMORY;
  PartialHistogram parts[kMaxHistogramParts] = {};
  const int status = parallel(part_count, 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      parts[i].bins = bins.get() + 2 * i * part_size;
      parts[i].tallies = tallies.get() + i * part_size;
      const int64_t end = std::min(tiles * (i + 1) / part_count * kTile, grid->size);
      kernels_on(on)->accumulate(*grid, tiles * i / part_count * kTile, end, x, *into, parts[i]);
    }
  });
  for (int64_t i = 0; status == NUQ_OK && i < part_count; ++i) merge(parts[i], *into);
  return status;
}

int nuq_pack(const nuq_target* on, const uint8_t* codes, int64_t count, int bits, uint8_t* packed) {
  if (!kernels_on(on) || !are_codes(codes, count, bits, packed)) return NUQ_BAD_ARGUMENT;
  return parallel_values(count, [&](int64_t begin, int64_t end) {
    kernels_on(on)->pack(codes + begin, end - begin, bits, packed + begin / 8 * bits);
  });
}

int nuq_unpack(const nuq_target* on, const uint8_t* packed, int64_t count, int bits,
               uint8_t* codes) {
  if (!kernels_on(on) || !are_codes(packed, count, bits, codes)) return NUQ_BAD_ARGUMENT;
  return parallel_values(count, [&](int64_t begin, int64_t end) {
    kernels_on(on)->unpack(packed + begin / 8 * bits, end - begin, bits, codes + begin);
  });
}

int nuq_linear(const nuq_target* on, const nuq_grid* grid, const uint8_t* packed,
               const nuq_product* product) {
  if (!is_product(grid, packed, product) || product->gains) return NUQ_BAD_ARGUMENT;
  if (const int status = check(on, grid, packed)) return status;
  std::atomic<bool> complete{true};
  const int64_t grain = ceil_div(4 * kGrain, grid->row * product->rows);
  const int status = parallel(grid->size / grid->row, grain, [&](int64_t first, int64_t last) {
    if (!kernels_on(on)->linear(*grid, first, last, packed, *product)) complete = false;
  });
  return complete ? status : NUQ_NO_MEMORY;
}

int nuq_change_basis(const nuq_target* on, const nuq_basis* job, const void* x, void* out) {
  if (!kernels_on(on) || !is_basis(job, x, out) || job->gains) return NUQ_BAD_ARGUMENT;
  return parallel(job->rows, ceil_div(kGrain, job->columns), [&](int64_t first, int64_t last) {
    kernels_on(on)->change_basis(*job, first, last, x, out);
  });
}

int nuq_rotate(const nuq_target* on, const nuq_rotation* job, const void* x, void* out) {
  if (!kernels_on(on) || !is_rotation(job, x, out)) return NUQ_BAD_ARGUMENT;
  return parallel(
      ceil_div(job->size, job->run), ceil_div(kGrain, job->run),
      [&](int64_t first, int64_t last) { kernels_on(on)->rotate(*job, first, last, x, out); });
}

int nuq_round_block_float(const nuq_target* on, const nuq_block_float* job, const void* x,
                          void* out) {
  if (!kernels_on(on) || !is_block_float(job, x, out)) return NUQ_BAD_ARGUMENT;
  const Patches patches(*job, patch_width(*job));
  const int64_t grain = ceil_div(kGrain, patches.height * lesser(patches.width, job->columns));
  return parallel(patches.count, grain, [&](int64_t first, int64_t last) {
    kernels_on(on)->block_float(*job, first, last, x, out);
  });
}

int nuq_sweep_columns(const nuq_target* on, const nuq_sweep* job) {
  if (!kernels_on(on) || !is_sweep(job)) return NUQ_BAD_ARGUMENT;
  return parallel(job->rows, ceil_div(4 * kTile, job->columns),
                  [&](int64_t first, int64_t last) { kernels_on(on)->sweep(*job, first, last); });
}
