// The C interface on CUDA: checks arguments, and enqueues kernels on the caller's stream.
#include "cuda/basis.cuh"
#include "cuda/block_float.cuh"
#include "cuda/codes.cuh"
#include "cuda/histogram.cuh"
#include "cuda/launch.cuh"
#include "cuda/one_scale.cuh"
#include "cuda/quantize.cuh"
#include "cuda/rotation.cuh"
#include "cuda/rounding.cuh"
#include "cuda/step.cuh"
#include "cuda/sweep.cuh"
#include "cuda/tensor_cores.cuh"

namespace nuq {
namespace {

template <class Stored>
int fake_quantize(const Call<Stored>& call, const Stored* x, Stored* out) {
  if constexpr (sizeof(Stored) < sizeof(double)) {
    if (call.grid.scale_count.value == 1 && call.grid.uses_packs && call.grid.seed == nullptr)
      return call.by_pack(round_with_one_scale<Stored>, x, out);
  }
  return call.by_pack(round_values<Stored, Stored>, x, out);
}

template <class Stored>
int step_forward(const Call<Stored>& call, const nuq_grid& grid, const nuq_step& step,
                 const Stored* x, Stored* out) {
  const PartialRanges<RealOf<Stored>> ranges(grid, step.scratch);
  const bool is_given = step.rule == NUQ_GIVEN, records = step.sample.values != nullptr;
  const bool measures = !is_given || records;
  const bool in_one_pass = measures && !ranges.by_columns && (is_given || ranges.are_blocks);
  int status = NUQ_OK;
  if (measures && ranges.by_columns) {
    status = launch(call.on, ranges.count, measure_columns<Stored>, step.sample, ranges, x);
  } else if (measures && !in_one_pass) {
    status = call.by_run(measure_runs<Stored>, step, ranges, x, static_cast<Stored*>(nullptr));
  }
  if (status != NUQ_OK) return status;
  const int64_t threads = is_given ? grid.scale_count : in_one_pass ? grid.table_count : 1;
  status = launch(call.on, threads, prepare_step<Stored>, call.grid, step, ranges);
  if (status == NUQ_OK && in_one_pass) {
    status = call.by_run(measure_runs<Stored>, step, ranges, x, out);
  } else if (status == NUQ_OK && out != nullptr) {
    status = fake_quantize(call, x, out);
  }
  if (status != NUQ_OK || !records) return status;
  return launch(call.on, step.sample.rows * kWarp, record_sample<Stored>, grid, step.sample, ranges,
                x);
}

template <class Stored>
int step_backward(const Call<Stored>& call, const nuq_grid& grid, const nuq_backward& job) {
  const Stored *x = call.in(job.x), *gradient = call.in(job.gradient);
  const TableParts parts(grid);
  double* const level_sums = job.scratch + (job.of_gain ? call.grid.runs : 0);
  int status = NUQ_OK;
  if (job.of_gain != nullptr) {
    status = call.by_run(sum_runs<Stored>, x, gradient, call.out(job.of_x), job.scratch);
  } else if (job.of_x != nullptr) {
    status = call.by_pack(mask_gradient<Stored>, x, gradient, call.out(job.of_x));
  }
  if (status == NUQ_OK && job.of_gaps != nullptr) {
    status = launch(call.on, parts.count * kThreads, sum_levels<Stored>, call.grid, parts, x,
                    gradient, level_sums);
  }
  const int64_t gains = job.of_gain ? job.gain_count : 0, runs = call.grid.runs;
  const bool in_parts = gains > 0 && runs > gains * kRunsInPart;
  if (status == NUQ_OK && in_parts) {
    const int64_t blocks = ceil_div(runs, gains * kRunsInPart) * gains;
    status = launch(call.on, blocks * kThreads, sum_parts, job.scratch, runs, gains);
  }
  if (status != NUQ_OK || (!job.of_gain && !job.of_gaps)) return status;
  const int64_t threads = gains == runs ? gains : gains * kThreads;
  return launch(call.on, greater(threads, grid.table_count * kThreads), finish_gradients<Stored>,
                call.grid, job, parts, job.scratch, in_parts ? kRunsInPart : 1, level_sums);
}

template <class Stored, int kBits, int kScales>
int in_tiles(const Call<Stored>& call, const uint8_t* packed, const nuq_product& product) {
  const int64_t outputs = call.grid.size / call.grid.row.value;
  const auto of = [&](auto tile) {
    using Tile = decltype(tile);
    const int64_t tiles = ceil_div(outputs, Tile::kOutputs);
    return launch(call.on, tiles * kThreads, tensor_product<Stored, kBits, Tile>, call.grid, packed,
                  product);
  };
  if (product.rows <= 8) return of(ProductTile<1, 1, kScales>{});
  return product.rows <= 16 ? of(ProductTile<2, 2, kScales>{}) : of(ProductTile<2, 4, kScales>{});
}

template <class Stored, int kBits>
int linear_on_tensor_cores(const Call<Stored>& call, const uint8_t* packed,
                           const nuq_product& product) {
  return call.grid.run.value % kChunk == 0 ? in_tiles<Stored, kBits, 1>(call, packed, product)
                                           : in_tiles<Stored, kBits, 2>(call, packed, product);
}

}  // namespace
}  // namespace nuq

using namespace nuq;

int nuq_abi_version(void) { return NUQ_ABI_VERSION; }

const char* nuq_device_error(void) { return cudaGetErrorString(last_error); }

int nuq_fake_quantize(const nuq_target* on, const nuq_grid* grid, const void* x, void* out) {
  if (!is_grid_with_levels(grid, x, out)) return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto, auto call) { return fake_quantize(call, call.in(x), call.out(out)); };
  return dispatch(on, grid, body, x, out);
}

int nuq_scale_and_round(const nuq_target* on, const nuq_grid* grid, int scale_dtype, const void* x,
                        void* out) {
  if (!is_grid_with_levels(grid, x, out) || grid->scale_count != run_count(*grid))
    return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto stored, auto call) {
    return call.by_run(scale_and_round<decltype(stored)>, scale_dtype, call.in(x), call.out(out));
  };
  return dispatch(on, grid, body, x, out);
}

int nuq_scale_from_range(const nuq_target* on, const nuq_grid* grid, int scale_dtype, int cover,
                         const void* low, const void* high) {
  if (!is_grid_with_levels(grid, low, high)) return NUQ_BAD_ARGUMENT;
  return dispatch(on, grid, [&](auto stored, auto call) {
    using Real = RealOf<decltype(stored)>;
    return launch(on, grid->scale_count, scales_from_ranges<decltype(stored), Real>, call.grid,
                  scale_dtype, cover != 0, static_cast<const Real*>(low),
                  static_cast<const Real*>(high));
  });
}

int nuq_encode(const nuq_target* on, const nuq_grid* grid, const void* x, uint8_t* codes) {
  if (!is_grid_with_levels(grid, x, codes)) return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto stored, auto call) {
    return call.by_pack(round_values<decltype(stored), uint8_t>, call.in(x), codes);
  };
  return dispatch(on, grid, body, x, codes);
}

int nuq_quantize(const nuq_target* on, const nuq_grid* grid, const void* x,
                 const nuq_packing* job) {
  if (!is_packing(grid, x, job)) return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto stored, auto call) {
    call.grid.form_teams(kOctet);
    const int64_t threads =
        job->computes_scales ? call.grid.runs * call.grid.team : ceil_div(grid->size, kOctet);
    return launch(on, threads, quantize<decltype(stored)>, call.grid, call.in(x), *job);
  };
  return dispatch(on, grid, body, x);
}

int nuq_dequantize(const nuq_target* on, const nuq_grid* grid, const uint8_t* packed, void* out) {
  if (!is_grid_with_levels(grid, packed, out)) return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto stored, auto call) {
    return call.by_pack(dequantize<decltype(stored)>, packed, call.out(out));
  };
  return dispatch(on, grid, body, out);
}

int nuq_mask_gradient(const nuq_target* on, const nuq_grid* grid, const void* x,
                      const void* gradient, void* out) {
  if (!is_grid_with_levels(grid, x, gradient, out)) return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto stored, auto call) {
    return call.by_pack(mask_gradient<decltype(stored)>, call.in(x), call.in(gradient),
                        call.out(out));
  };
  return dispatch(on, grid, body, x, gradient, out);
}

int nuq_run_range(const nuq_target* on, const nuq_grid* grid, const void* x, void* low,
                  void* high) {
  if (!is_grid(grid, x, low, high) || grid->scale_count != run_count(*grid))
    return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto stored, auto call) {
    using Real = RealOf<decltype(stored)>;
    return call.by_run(run_range<decltype(stored), Real>, call.in(x), static_cast<Real*>(low),
                       static_cast<Real*>(high));
  };
  return dispatch(on, grid, body, x);
}

int nuq_accumulate(const nuq_target* on, const nuq_grid* grid, const void* x,
                   const nuq_histogram* into) {
  if (!is_grid(grid, x) || !is_histogram(into) || !into->heaviest || !into->tallies)
    return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto stored, auto call) {
    using Real = RealOf<decltype(stored)>;
    const Binning binning(*into, grid->size, static_cast<Real>(into->pivot));
    const int status = call.by_pack(tally<decltype(stored)>, call.in(x), binning);
    return status != NUQ_OK ? status : launch(on, binning.zero_bin + 1, add_tallies, binning);
  };
  return dispatch(on, grid, body, x);
}

int nuq_step_forward(const nuq_target* on, const nuq_grid* grid, const nuq_step* step,
                     const void* x, void* out) {
  if (!is_step(grid, step, x)) return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto, auto call) {
    return step_forward(call, *grid, *step, call.in(x), call.out(out));
  };
  return dispatch(on, grid, body, x, out);
}

int nuq_step_backward(const nuq_target* on, const nuq_grid* grid, const nuq_backward* job) {
  if (!is_backward(grid, job)) return NUQ_BAD_ARGUMENT;
  const auto body = [&](auto, auto call) { return step_backward(call, *grid, *job); };
  return dispatch(on, grid, body, job->x, job->gradient, job->of_x);
}

int nuq_pack(const nuq_target* on, const uint8_t* codes, int64_t count, int bits, uint8_t* packed) {
  if (!are_codes(codes, count, bits, packed)) return NUQ_BAD_ARGUMENT;
  return launch(on, ceil_div(count, 8), pack, codes, count, bits, packed);
}

int nuq_unpack(const nuq_target* on, const uint8_t* packed, int64_t count, int bits,
               uint8_t* codes) {
  if (!are_codes(packed, count, bits, codes)) return NUQ_BAD_ARGUMENT;
  return launch(on, ceil_div(count, 8), unpack, packed, count, bits, codes);
}

int nuq_linear(const nuq_target* on, const nuq_grid* grid, const uint8_t* packed,
               const nuq_product* product) {
  if (!is_product(grid, packed, product)) return NUQ_BAD_ARGUMENT;
  return dispatch(on, grid, [&](auto stored, auto call) -> int {
    if constexpr (sizeof stored == sizeof(double)) {
      return NUQ_BAD_ARGUMENT;
    } else {
      const int64_t threads = grid->size / grid->row * kWarp;
      return launch(on, threads, linear<decltype(stored)>, call.grid, packed, *product);
    }
  });
}

int nuq_has_tensor_cores(const nuq_target* on, int* answer) {
  if (on == nullptr || answer == nullptr) return NUQ_BAD_ARGUMENT;
  // A new device can also run a build for sm_75 alone, whose kernel is empty.
  cudaFuncAttributes code;
  if (failed(cudaSetDevice(static_cast<int>(on->unit))) ||
      failed(cudaFuncGetAttributes(&code, tensor_product<Half, 4, ProductTile<1, 1, 1>>))) {
    return NUQ_DEVICE_ERROR;
  }
  *answer = code.ptxVersion >= 80;
  return NUQ_OK;
}

int nuq_linear_on_tensor_cores(const nuq_target* on, const nuq_grid* grid, const uint8_t* packed,
                               const nuq_product* product) {
  if (!suits_tensor_cores(grid, packed, product)) return NUQ_BAD_ARGUMENT;
  return dispatch(on, grid, [&](auto stored, auto call) -> int {
    using Stored = decltype(stored);
    if constexpr (sizeof stored == 2) {
      if (call.grid.bits == 2) return linear_on_tensor_cores<Stored, 2>(call, packed, *product);
      if (call.grid.bits == 3) return linear_on_tensor_cores<Stored, 3>(call, packed, *product);
      if (call.grid.bits == 4) return linear_on_tensor_cores<Stored, 4>(call, packed, *product);
    }
    return NUQ_BAD_ARGUMENT;
  });
}

int nuq_sweep_columns(const nuq_target* on, const nuq_sweep* job) {
  if (!is_sweep(job)) return NUQ_BAD_ARGUMENT;
  return launch(on, job->rows * kWarp, sweep, *job);
}

int nuq_change_basis(const nuq_target* on, const nuq_basis* job, const void* x, void* out) {
  if (!is_basis(job, x, out)) return NUQ_BAD_ARGUMENT;
  int status = NUQ_BAD_ARGUMENT;
  with_product_dtype(job->dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const Divisor strips(ceil_div(job->columns, kStrip));
    status = launch(on, job->rows * strips.value * kThreads, change_basis<Stored>, *job, strips,
                    hadamard_norm<float>(job->width), Call<Stored>::in(x), Call<Stored>::out(out));
  });
  return status;
}

int nuq_rotate(const nuq_target* on, const nuq_rotation* job, const void* x, void* out) {
  if (!is_rotation(job, x, out)) return NUQ_BAD_ARGUMENT;
  int status = NUQ_BAD_ARGUMENT;
  with_real(job->dtype, [&](auto real) {
    using Real = decltype(real);
    status = launch(on, ceil_div(job->size, job->run) * kThreads, rotate<Real>, *job,
                    Call<Real>::in(x), Call<Real>::out(out));
  });
  return status;
}

int nuq_round_block_float(const nuq_target* on, const nuq_block_float* job, const void* x,
                          void* out) {
  if (!is_block_float(job, x, out)) return NUQ_BAD_ARGUMENT;
  const Patches squares(*job, job->tile_columns);
  int status = NUQ_BAD_ARGUMENT;
  with_dtype(job->dtype, [&](auto stored) {
    using Stored = decltype(stored);
    status = launch(on, squares.count * kWarp, block_float<Stored>, *job, squares,
                    Call<Stored>::in(x), Call<Stored>::out(out));
  });
  return status;
}
