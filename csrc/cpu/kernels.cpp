// The kernels, in compiler vector extensions. The build compiles this file once per instruction
// set.
#include "cpu/kernels.h"

#include "cpu/block_float.h"
#include "cpu/histogram.h"
#include "cpu/linear.h"
#include "cpu/ranges.h"
#include "cpu/rotation.h"
#include "cpu/rounding.h"
#include "cpu/step_passes.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packing assumes little-endian words");

namespace nuq::NUQ_ISA {
namespace {

// Rounding

// Calls body(Stored{}, depth) with the grid's storage type and search depth.
template <class Body>
void with_format(const nuq_grid& grid, Body body) {
  with_dtype(grid.dtype, [&](auto stored) {
    with_depth(grid.level_count, [&](auto depth) { body(stored, depth); });
  });
}

template <class Stored, int kDepth, class Prepare = NoPreparation>
void round_values(const nuq_grid& grid, int64_t begin, int64_t end, const void* x, void* out,
                  Prepare prepare = {}) {
  Rounder<RealOf<Stored>, kDepth> rounder(grid, end - begin);
  Staging<Stored> input, output;
  const auto round = [&](const Tile<RealOf<Stored>>& tile) {
    rounder.round(tile, input.read(x, tile.begin, tile.count),
                  output.destination(out, tile.begin, tile.count));
    output.commit_levels(out, tile.begin, tile.count);
  };
  for_each_tile<RealOf<Stored>>(grid, begin, end, round, prepare);
}

void fake_quantize(const nuq_grid& grid, int64_t begin, int64_t end, const void* x, void* out) {
  with_format(grid, [&](auto stored, auto depth) {
    round_values<decltype(stored), depth>(grid, begin, end, x, out);
  });
}

// Computes each scale just before its values are rounded, while they are in the L1 cache.
void scale_and_round(const nuq_grid& grid, int64_t first_run, int64_t end_run, int scale_dtype,
                     const void* x, void* out) {
  with_format(grid, [&](auto stored, auto depth) {
    RangeReader<decltype(stored)> ranges(grid, x, first_run);
    int64_t run = first_run;
    const auto compute_scales = [&](int64_t stop) {
      RealOf<decltype(stored)> low[kTile], high[kTile];
      int count = 0;
      for (; ranges.position() < stop; ++count) ranges.next(low[count], high[count]);
      write_scales(grid, scale_dtype, grid.seed != nullptr, run, count, low, high);
      run += count;
    };
    round_values<decltype(stored), depth>(grid, ranges.position(), run_begin(grid, end_run), x, out,
                                          compute_scales);
  });
}

void encode(const nuq_grid& grid, int64_t begin, int64_t end, const void* x, uint8_t* codes) {
  with_format(grid, [&](auto stored, auto depth) {
    using Real = RealOf<decltype(stored)>;
    Rounder<Real, depth> rounder(grid, end - begin);
    Staging<decltype(stored)> input;
    alignas(64) typename Lanes<Real>::Index wide[kTile];
    for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
      rounder.round(tile, input.read(x, tile.begin, tile.count), wide);
      uint8_t* to = codes + tile.begin;
      for (int i = 0, count = tile.count; i < count; ++i) to[i] = static_cast<uint8_t>(wide[i]);
    });
  });
}

void mask_gradient(const nuq_grid& grid, int64_t begin, int64_t end, const void* x,
                   const void* gradient, void* out) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    using V = Reals<Real>;
    Staging<decltype(stored)> input, incoming, output;
    for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
      const GradientLimits<Real> limits(tile.levels, static_cast<int>(grid.level_count));
      const Real* values = input.read(x, tile.begin, tile.count);
      const Real* passed = incoming.read(gradient, tile.begin, tile.count);
      Real* to = output.destination(out, tile.begin, tile.count);
      tile.scales.for_each_vector([=](int i, V scale) {
        const V scaled = load<V>(values + i) / divisor(scale), through = load<V>(passed + i);
        store(to + i, limits.clip(scaled) ? V{} : through);
      });
      output.commit(out, tile.begin, tile.count);
    });
  });
}

// Training

int64_t measure_runs(const nuq_grid& grid, int64_t first_run, int64_t end_run, const nuq_step& step,
                     const void* x, void* out) {
  int64_t left_out = 0;
  with_dtype(grid.dtype, [&](auto stored) {
    RunMeasurer<decltype(stored)> runs(grid, step, x, first_run);
    const int64_t begin = run_begin(grid, first_run), end = run_begin(grid, end_run);
    if (out != nullptr) {
      with_depth(grid.level_count, [&](auto depth) {
        round_values<decltype(stored), depth>(grid, begin, end, x, out,
                                              [&](int64_t stop) { runs.measure_until(stop); });
      });
    }
    runs.measure_until(end);
    left_out = runs.left_out();
  });
  return left_out;
}

void run_gradients(const nuq_grid& grid, int64_t first_run, int64_t end_run,
                   const nuq_backward& job, double* sums) {
  with_format(grid, [&](auto stored, auto depth) {
    sum_runs<decltype(stored), depth>(grid, first_run, end_run, job, sums);
  });
}

void level_gradients(const nuq_grid& grid, int64_t part, const nuq_backward& job, double* sums) {
  with_format(grid, [&](auto stored, auto depth) {
    sum_levels<decltype(stored), depth>(grid, part, job, sums);
  });
}

// Packing

constexpr int kWords = 32;

void pack(const uint8_t* __restrict codes, int64_t count, int bits, uint8_t* __restrict packed) {
  if (bits == 4) {  // The usual width, in a form that the compiler vectorises.
    for (int64_t i = 0; i < count / 2; ++i) packed[i] = (codes[2 * i] & 15) | codes[2 * i + 1] << 4;
    if (count % 2) packed[count / 2] = codes[count - 1] & 15;
    return;
  }
  with_bits(bits, [=](auto width) {
    const int64_t whole = count / 8, rest = count % 8;
    int64_t i = 0;
    // In two loops the first is vectorised. Each store's spare bytes are overwritten by the next.
    for (; i + kWords + 8 <= whole; i += kWords) {
      uint64_t words[kWords];
      for (int j = 0; j < kWords; ++j)
        words[j] = pack_eight(load<uint64_t>(codes + 8 * (i + j)), width);
      for (int j = 0; j < kWords; ++j) store(packed + (i + j) * width, words[j]);
    }
    for (; i < whole; ++i) {
      const uint64_t word = pack_eight(load<uint64_t>(codes + 8 * i), width);
      memcpy(packed + i * width, &word, width);
    }
    uint64_t word = 0;
    memcpy(&word, codes + 8 * whole, rest);
    word = pack_eight(word, width);
    memcpy(packed + whole * width, &word, (rest * width + 7) / 8);
  });
}

void unpack(const uint8_t* __restrict packed, int64_t count, int bits, uint8_t* __restrict codes) {
  if (bits == 4) {
    for (int64_t i = 0; i < count / 2; ++i)
      codes[2 * i] = packed[i] & 15, codes[2 * i + 1] = packed[i] >> 4;
    if (count % 2) codes[count - 1] = packed[count / 2] & 15;
    return;
  }
  with_bits(bits, [=](auto width) {
    const int64_t bytes = (count * width + 7) / 8;
    int64_t i = 0;
    // Whole words are read only while they lie inside the input.
    for (; i * width + 8 <= bytes && 8 * i + 8 <= count; ++i) {
      store(codes + 8 * i, unpack_eight(load<uint64_t>(packed + i * width), width));
    }
    for (; 8 * i < count; ++i) {
      uint64_t word = 0;
      memcpy(&word, packed + i * width, lesser<int64_t>(width, bytes - i * width));
      word = unpack_eight(word, width);
      memcpy(codes + 8 * i, &word, lesser<int64_t>(8, count - 8 * i));
    }
  });
}

void dequantize(const nuq_grid& grid, int64_t begin, int64_t end, const uint8_t* packed,
                void* out) {
  const int bits = bits_for(grid.level_count);
  with_format(grid, [&](auto stored, auto depth) {
    using Real = RealOf<decltype(stored)>;
    Decoder<Real, depth> decoder;
    Staging<decltype(stored)> output;
    uint8_t codes[kTile + 8 + kVectorBytes] = {};
    for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
      const int count = tile.count, lead = static_cast<int>(tile.begin % 8);
      const uint8_t* from = packed + tile.begin / 8 * bits;
      Real* to = output.destination(out, tile.begin, count);
      if (tile.begin == begin || grid.table_count > 1) {
        decoder.set_levels(tile.levels, static_cast<int>(grid.level_count));
      }
      if constexpr (Decoder<Real, depth>::kCanReadWords) {
        if (lead == 0 && tile.begin + count + 64 <= grid.size) {
          decoder.decode_words(tile, from, bits, to);
          return output.commit_levels(out, tile.begin, count);
        }
      }
      unpack(from, lead + count, bits, codes);
      decoder.decode(tile, codes + lead, to);
      output.commit_levels(out, tile.begin, count);
    });
  });
}

// Statistics

void run_range(const nuq_grid& grid, int64_t first_run, int64_t end_run, const void* x, void* low,
               void* high) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    RangeReader<decltype(stored)> ranges(grid, x, first_run);
    for (int64_t run = first_run; run < end_run; ++run) {
      ranges.next(static_cast<Real*>(low)[run], static_cast<Real*>(high)[run]);
    }
  });
}

void scales_from_ranges(const nuq_grid& grid, int64_t first, int64_t end, int scale_dtype,
                        bool cover, const void* low, const void* high) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    write_scales(grid, scale_dtype, cover, first, end - first,
                 static_cast<const Real*>(low) + first, static_cast<const Real*>(high) + first);
  });
}

void accumulate(const nuq_grid& grid, int64_t begin, int64_t end, const void* x,
                const nuq_histogram& histogram, PartialHistogram& part) {
  with_dtype(grid.dtype, [&](auto stored) {
    Accumulator<decltype(stored)>(grid, x, histogram, part).add(begin, end);
  });
}

}  // namespace

const Kernels kKernels = {
    fake_quantize, scale_and_round, scales_from_ranges, encode,       dequantize,
    mask_gradient, run_range,       accumulate,         pack,         unpack,
    linear,        rotate,          block_float,        measure_runs, measure_columns,
    run_gradients, level_gradients};

}  // namespace nuq::NUQ_ISA
