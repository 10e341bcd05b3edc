// The kernels, in compiler vector extensions. The build compiles this file once per instruction set.
#include "cpu/kernels.h"

#include "cpu/table.h"
#include "cpu/tiles.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packing assumes little-endian words");

namespace nuq::NUQ_ISA {
namespace {

// Rounding

// Writes the chosen level times the scale if `out` holds reals, and otherwise the code.
template <class Real, int kDepth, class Out>
void round_tile(const Table<Real, kDepth>& table, const Tile<Real>& tile, const int64_t* seed,
                const Real* x, Out* __restrict out) {
  using V = Reals<Real>;
  const auto emit = [out](int i, V scaled, V scale, Choice<Real> choice) {
    if constexpr (std::is_same_v<Out, Real>) {
      store(out + i, keep_nan(scaled, choice.level * scale));
    } else {
      store(out + i, choice.code);
    }
  };
  if (seed == nullptr) {
    tile.scales.for_each_vector(tile.count, [&](int i, V scale) {
      const V scaled = load<V>(x + i) / divisor(scale);
      emit(i, scaled, scale, table.nearest(scaled));
    });
    return;
  }
  const uint64_t key = *seed;
  const auto index_high = static_cast<uint32_t>(tile.begin >> 32);
  typename Lanes<Real>::Words index_low{};
  for (int lane = 0; lane < Lanes<Real>::kCount; ++lane) {
    index_low[lane] = static_cast<uint32_t>(tile.begin + lane);
  }
  tile.scales.for_each_vector(tile.count, [&](int i, V scale) {
    const auto bits = random_bits(key, index_high, index_low + static_cast<uint32_t>(i));
    const V draw = __builtin_convertvector(bit_cast<typename Lanes<Real>::Ints>(bits), V);
    const V scaled = load<V>(x + i) / divisor(scale);
    emit(i, scaled, scale, table.stochastic(scaled, draw));
  });
}

// Calls body(Stored{}, table, tile, values) for each tile, with its table ready for searching.
template <class Body>
void for_each_search(const nuq_grid& grid, int64_t begin, int64_t end, const void* x, Body body) {
  with_dtype(grid.dtype, [&](auto stored) {
    with_depth(grid.level_count, [&](auto depth) {
      using Real = RealOf<decltype(stored)>;
      Table<Real, depth> table;
      Staging<decltype(stored)> input;
      for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
        table.prepare_search(tile.levels, static_cast<int>(grid.level_count), grid.seed != nullptr);
        body(stored, table, tile, input.read(x, tile.begin, tile.count));
      });
    });
  });
}

void fake_quantize(const nuq_grid& grid, int64_t begin, int64_t end, const void* x, void* out) {
  for_each_search(grid, begin, end, x, [&](auto stored, auto& table, auto& tile, auto* values) {
    Staging<decltype(stored)> output;
    round_tile(table, tile, grid.seed, values, output.destination(out, tile.begin, tile.count));
    output.commit_levels(out, tile.begin, tile.count);
  });
}

void encode(const nuq_grid& grid, int64_t begin, int64_t end, const void* x, uint8_t* codes) {
  for_each_search(grid, begin, end, x, [&](auto stored, auto& table, auto& tile, auto* values) {
    alignas(64) typename Lanes<RealOf<decltype(stored)>>::Index wide[kTile];
    round_tile(table, tile, grid.seed, values, wide);
    uint8_t* to = codes + tile.begin;
    for (int i = 0, count = tile.count; i < count; ++i) to[i] = static_cast<uint8_t>(wide[i]);
  });
}

void mask_gradient(const nuq_grid& grid, int64_t begin, int64_t end, const void* x,
                   const void* gradient, void* out) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    using V = Reals<Real>;
    Staging<decltype(stored)> input, incoming, output;
    for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
      const float* top = tile.levels + grid.level_count - 1;
      const Real low = gradient_limit<Real>(tile.levels[0], tile.levels[1]);
      const Real high = gradient_limit<Real>(top[0], top[-1]);
      const Real* values = input.read(x, tile.begin, tile.count);
      const Real* passed = incoming.read(gradient, tile.begin, tile.count);
      Real* to = output.destination(out, tile.begin, tile.count);
      tile.scales.for_each_vector(tile.count, [=](int i, V scale) {
        const V scaled = load<V>(values + i) / divisor(scale), through = load<V>(passed + i);
        store(to + i, ((scaled < low) | (scaled > high)) ? V{} : through);
      });
      output.commit(out, tile.begin, tile.count);
    });
  });
}

// Packing

// Calls body(bits) with a compile-time width, which turns every shift and mask into a constant.
template <int kBits = 8, class Body>
void with_bits(int bits, Body body) {
  if (bits == kBits) return body(std::integral_constant<int, kBits>{});
  if constexpr (kBits > 1) with_bits<kBits - 1>(bits, body);
}

void pack(const uint8_t* codes, int64_t count, int bits, uint8_t* packed) {
  with_bits(bits, [=](auto width) {
    const int64_t whole = count / 8, rest = count % 8;
    for (int64_t i = 0; i < whole; ++i) {
      const uint64_t word = pack_eight(load<uint64_t>(codes + 8 * i), width);
      memcpy(packed + i * width, &word, width);
    }
    uint64_t word = 0;
    memcpy(&word, codes + 8 * whole, rest);
    word = pack_eight(word, width);
    memcpy(packed + whole * width, &word, (rest * width + 7) / 8);
  });
}

void unpack(const uint8_t* packed, int64_t count, int bits, uint8_t* codes) {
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

void dequantize(const nuq_grid& grid, int64_t begin, int64_t end, const uint8_t* packed, void* out) {
  const int bits = bits_for(grid.level_count);
  with_dtype(grid.dtype, [&](auto stored) {
    with_depth(grid.level_count, [&](auto depth) {
      using Real = RealOf<decltype(stored)>;
      Table<Real, depth> table;
      Staging<decltype(stored)> output;
      uint8_t codes[kTile];
      alignas(64) typename Lanes<Real>::Index wide[kTile] = {};
      for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
        const int count = tile.count, lead = static_cast<int>(tile.begin % 8);
        unpack(packed + tile.begin / 8 * bits, lead + count, bits, codes);
        for (int i = 0; i < count; ++i) wide[i] = codes[lead + i];
        if (tile.begin == begin || grid.table_count > 1) {
          table.set_levels(tile.levels, static_cast<int>(grid.level_count));
        }
        Real* to = output.destination(out, tile.begin, count);
        tile.scales.for_each_vector(count, [&](int i, Reals<Real> scale) {
          store(to + i, table.level(load<Indices<Real>>(wide + i)) * scale);
        });
        output.commit_levels(out, tile.begin, count);
      });
    });
  });
}

// Statistics

void run_range(const nuq_grid& grid, int64_t first_run, int64_t end_run, const void* x, void* low,
               void* high) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    using V = Reals<Real>;
    const V infinity = broadcast<Real>(INFINITY);
    const int64_t runs_in_row = (grid.row + grid.run - 1) / grid.run;
    int64_t column = first_run % runs_in_row * grid.run;
    int64_t begin = first_run / runs_in_row * grid.row + column;
    Staging<Stored> input;
    for (int64_t run = first_run; run < end_run; ++run) {
      const int64_t length = lesser(grid.run, grid.row - column);
      V lows = infinity, highs = -infinity;
      for (int64_t done = 0; done < length; done += kTile) {
        const int count = static_cast<int>(lesser<int64_t>(kTile, length - done));
        const Real* values = input.read(x, begin + done, count);
        for (int i = 0; i < count; i += Lanes<Real>::kCount) {
          const V value = load<V>(values + i);
          const V counted = is_ordinary<Stored>(value) ? value : broadcast<Real>(NAN);
          lows = lesser(counted, lows);
          highs = greater(counted, highs);
        }
      }
      Real least = lows[0], greatest = highs[0];
      for (int lane = 1; lane < Lanes<Real>::kCount; ++lane) {
        least = lesser<Real>(least, lows[lane]);
        greatest = greater<Real>(greatest, highs[lane]);
      }
      // Adding zero turns -0 into +0, so the order of the values does not show.
      static_cast<Real*>(low)[run] = least + 0;
      static_cast<Real*>(high)[run] = greatest + 0;
      begin += length;
      column = column + length == grid.row ? 0 : column + length;
    }
  });
}

void accumulate(const nuq_grid& grid, int64_t begin, int64_t end, const void* x,
                const nuq_histogram& histogram, PartialHistogram& part) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    typedef double Moments __attribute__((vector_size(16)));
    const int mantissa_bits = static_cast<int>(histogram.mantissa_bits);
    const auto pivot = static_cast<Real>(histogram.pivot);
    constexpr uint32_t zero_bins = PartialHistogram::kZeroBins;
    const uint32_t zero_bin = (PartialHistogram::kOctaves - 1u) << mantissa_bits;
    const uint32_t discard_bin = zero_bin + zero_bins;
    Staging<Stored> input;
    Spread<double> weights(grid, histogram.scale_weight, begin);
    alignas(64) Real scaled[kTile];
    alignas(64) uint32_t bin[kTile];
    for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
      const int count = tile.count;
      const Real* values = input.read(x, tile.begin, count);
      tile.scales.for_each_vector(count, [&](int i, Reals<Real> scale) {
        store(scaled + i, load<Reals<Real>>(values + i) / divisor(scale));
      });
      int left_out = 0;
      for (int i = 0; i < count; ++i) {
        const bool counts = is_ordinary<Stored>(values[i]);
        const auto offset = bit_cast<uint32_t>(static_cast<float>(scaled[i] - pivot));
        const uint32_t own =
            scaled[i] == 0 ? zero_bin + i % zero_bins : offset >> (23 - mantissa_bits);
        bin[i] = counts ? own : discard_bin;
        left_out += !counts;
      }
      part.left_out += left_out;

      double* const bins = part.bins;
      const auto add_all = [&](auto weight_of) {
        for (int i = 0; i < count; ++i) {
          const uint32_t octave = bin[i] >> mantissa_bits;
          if (__builtin_expect(!part.in_use[octave], false)) {
            memset(bins + (octave << mantissa_bits) * 2, 0, sizeof(Moments) << mantissa_bits);
            part.in_use[octave] = true;
          }
          const double weight = weight_of(i);
          double* const to = bins + size_t{bin[i]} * 2;
          store(to, load<Moments>(to) + Moments{weight, weight * scaled[i]});
        }
      };
      weights.advance(count);
      const double* spread = weights.values();
      const int stride = weights.uniform() ? 0 : 1;
      if (const double* own = histogram.value_weight) {
        add_all([&](int i) { return spread[i * stride] * own[tile.begin + i]; });
      } else if (weights.uniform()) {
        add_all([weight = spread[0]](int) { return weight; });
      } else {
        add_all([spread](int i) { return spread[i]; });
      }
    });
  });
}

}  // namespace

const Kernels kKernels = {fake_quantize, encode,     dequantize, mask_gradient,
                          run_range,     accumulate, pack,       unpack};

}  // namespace nuq::NUQ_ISA
