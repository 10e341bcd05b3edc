// Turns codes of 2 to 4 bits into pairs of bfloat16 weights, for AVX-512's products of such pairs.
//
// The table is scaled and rounded anew for each run, so a weight is the one that dequantizing
// gives. A lane reads a word of eight codes, and the jth vector of a chunk pairs its codes j and j
// + 4.
#pragma once

#include <cpuid.h>

#include "cpu/chunk_decoder.h"
#include "cpu/product_parts.h"

namespace nuq::NUQ_ISA {

using Pairs = Lanes<float>::Words;
constexpr int kPairLanes = 16, kChunkVectors = 4, kChunkPairs = kChunkVectors * kPairLanes;

static bool multiplies_pairs(const nuq_grid& grid) {
  static const bool has_instructions = [] {
    unsigned features = 0, unused;
    return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && (features >> 5 & 1);
  }();
  return has_instructions && grid.dtype == NUQ_BFLOAT16 && grid.level_count > 2 &&
         grid.level_count <= 16 && (grid.run % 32 == 0 || grid.run == grid.row);
}

// These two are in assembly, so that the compiler uses their extension nowhere else.
NUQ_INLINE __m512i narrowed(Reals<float> low, Reals<float> high) {
  __m512i both;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both) : "v"(high), "v"(low));
  return both;
}

NUQ_INLINE void add_products(Reals<float>& sum, Pairs a, Pairs b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Writes a chunk of one input in the decoder's order, a pair every `stride` words. Past the end of
// the row they are zero.
NUQ_INLINE void arrange_pairs(const nuq_grid& grid, const void* x, int64_t row, int64_t chunk,
                              uint32_t* to, int stride) {
  uint16_t values[2 * kChunkPairs] = {};
  const int64_t column = chunk * 2 * kChunkPairs;
  const uint16_t* from = static_cast<const uint16_t*>(x) + row * grid.row + column;
  if (column + 2 * kChunkPairs > grid.row) {
    from = static_cast<uint16_t*>(memcpy(values, from, 2 * (grid.row - column)));
  }
  for (int lane = 0; lane < kPairLanes; ++lane, from += 8) {
    for (int j = 0; j < kChunkVectors; ++j) {
      to[(j * kPairLanes + lane) * stride] = from[j] | uint32_t{from[j + 4]} << 16;
    }
  }
}

// It decodes a panel of the matrix's rows. A chunk has `kScales` scales, for equal shares of it.
template <int kBits, int kScales>
class PairDecoder {
  using Chunk = ChunkDecoder<kBits>;
  using V = Reals<float>;

 public:
  static constexpr int kPanel = 24;

  // One row of the matrix.
  struct Row {
    const uint8_t* codes;
    const float* scales;
    V levels;
  };

  // What a chunk has in every row.
  struct Place {
    uint64_t present;  // Marks its bytes, of which the last chunk may have fewer.
    int64_t first_byte, runs[kScales];
  };

  PairDecoder(const nuq_grid& grid, const uint8_t* packed, const nuq_product& operands)
      : chunks(ceil_div(grid.row, Chunk::kCodes)),
        grid_(grid),
        operands_(operands),
        packed_(packed),
        runs_(runs_in_row(grid)),
        row_bytes_(grid.row / 8 * kBits),
        scales_(kPanel * runs_),
        places_(chunks) {
    for (int64_t chunk = 0, run = 0; has_memory() && chunk < chunks; ++chunk) {
      Place& place = places_.get()[chunk];
      place.first_byte = chunk * Chunk::kBytes;
      const int64_t bytes = lesser<int64_t>(Chunk::kBytes, row_bytes_ - place.first_byte);
      place.present = ~uint64_t{0} >> (64 - bytes);
      for (int i = 0; i < kScales; ++i) {
        const int64_t column = (chunk * kScales + i) * Chunk::kCodes / kScales;
        place.runs[i] = run += column >= (run + 1) * grid.run && run + 1 < runs_;
      }
    }
    set_levels(0, grid.levels);
  }

  bool has_memory() const { return scales_.get() && places_.get(); }

  NUQ_METHOD Place place(int64_t chunk) const { return places_.get()[chunk]; }

  __attribute__((noinline)) void set_panel(int64_t first, int count) {
    first_ = first, count_ = count;
    read_scales(grid_, operands_, first, count, scales_.get());
    for (int k = 0; grid_.table_count > 1 && k < count; ++k) {
      set_levels(k, levels_of_run(grid_, (first + k) * runs_));
    }
  }

  // Past the end of the panel, its last row comes again.
  NUQ_METHOD Row row(int k) const {
    k = lesser(k, count_ - 1);
    return {packed_ + (first_ + k) * row_bytes_, scales_.get() + k * runs_,
            levels_[grid_.table_count > 1 ? k : 0]};
  }

  // Calls body(j, weights) for each vector of a chunk, and fetches the row that is so far `ahead`.
  template <class Body>
  NUQ_METHOD void decode(const Row& row, const Place& place, int ahead, Body body) const {
    const uint8_t* codes = row.codes + place.first_byte;
    prefetch(codes, ahead * row_bytes_);
    auto words = bit_cast<Pairs>(Chunk::words_of(_mm512_maskz_loadu_epi8(place.present, codes)));
    if constexpr (kBits < 4) words = (words & 0xffff) | (words << (16 - 4 * kBits) & ~0xffffu);
    const int64_t* runs = place.runs;
    __m512i tables[kScales / 2];
#pragma GCC unroll 2
    for (int i = 0; i < kScales; i += 2) {
      tables[i / 2] =
          narrowed(row.levels * row.scales[runs[i]], row.levels * row.scales[runs[i + 1]]);
    }
    const Pairs lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Pairs table_of_lane = lanes / (kPairLanes / kScales) * 0x00100010;
#pragma GCC unroll 4
    for (int j = 0; j < kChunkVectors; ++j) {
      const auto at = bit_cast<__m512i>((words >> j * kBits & 0x000f000f) | table_of_lane);
      if constexpr (kScales == 2) {
        body(j, bit_cast<Pairs>(_mm512_maskz_permutexvar_epi16(~0u, at, tables[0])));
      } else {
        body(j, bit_cast<Pairs>(_mm512_permutex2var_epi16(tables[0], at, tables[1])));
      }
    }
  }

  const int64_t chunks;

 private:
  // The table repeats, so that a code needs no mask of its own width.
  void set_levels(int k, const float* levels) {
    for (int i = 0; i < kPairLanes; ++i) {
      levels_[k][i] = levels[lesser<int64_t>(i % (1 << kBits), grid_.level_count - 1)];
    }
  }

  const nuq_grid& grid_;
  const nuq_product& operands_;
  const uint8_t* const packed_;
  const int64_t runs_, row_bytes_;
  int64_t first_ = 0;
  int count_ = 0;
  V levels_[kPanel];
  Scratch<float> scales_;
  Scratch<Place> places_;
};

}  // namespace nuq::NUQ_ISA
