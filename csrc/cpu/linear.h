// Multiplies a few rows by a packed matrix, whose weights exist only in registers.
//
// Each lane of a vector reads one word of consecutive codes, and the vectors of a chunk take the
// words' first codes, their second codes, and so on. The inputs are put in that order once.
#pragma once

#include <stdlib.h>

#include "cpu/table.h"
#include "cpu/tiles.h"
#ifdef NUQ_ISA_AVX2
#include "cpu/byte_table.h"
#endif

namespace nuq::NUQ_ISA {

template <int kBits>
class ChunkDecoder {
  using V = Reals<float>;
  using I = Indices<float>;

 public:
  static constexpr int kLanes = Lanes<float>::kCount, kWordCodes = kBits <= 4 ? 8 : 4;
  static constexpr int kCodes = kLanes * kWordCodes, kBytes = kCodes * kBits / 8;
  // The last word is read whole, which reaches past the chunk.
  static constexpr int kReach = kBytes + 4;

  void set_levels(const float* levels, int count) { table_.set_levels(levels, count); }

  // Calls body(j, levels) with the j-th code of every word.
  template <class Body>
  NUQ_METHOD void decode(const uint8_t* chunk, Body body) const {
#ifdef NUQ_ISA_AVX2
    if constexpr (kBits == 4) {
      constexpr int8_t transpose[] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
      const Bytes pairs = _mm256_shuffle_epi8(
          load<Bytes>(chunk), _mm256_broadcastsi128_si256(load<__m128i>(transpose)));
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        __m256 levels[4];
        table_.levels(_mm256_srli_epi16(pairs, 4 * half) & _mm256_set1_epi8(15), levels);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) body(2 * i + half, levels[i]);
      }
    } else
#endif
        if constexpr (kBits == 8 && kLongestPermute < 256) {
      // No register holds this table, and indices from memory need not leave a vector first.
#pragma GCC unroll 4
      for (int j = 0; j < kWordCodes; ++j) {
        V levels{};
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) levels[lane] = table_.level(chunk[4 * lane + j]);
        body(j, levels);
      }
    } else {
      const I words = read_words(chunk);
#pragma GCC unroll 8
      for (int j = 0; j < kWordCodes; ++j) {
        body(j, table_.level(words >> j * kBits & kMask));
      }
    }
  }

 private:
#ifdef NUQ_ISA_AVX512
  // Its permutes ignore the bits above a table of 16 or more.
  static constexpr int kMask = kBits >= 4 ? -1 : (1 << kBits) - 1;
#else
  static constexpr int kMask = (1 << kBits) - 1;
#endif

  NUQ_INLINE I read_words(const uint8_t* chunk) {
    constexpr int width = kWordCodes * kBits;
    if constexpr (width == 32) return load<I>(chunk);
    if constexpr (width == 16) {
      typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
      return __builtin_convertvector(load<Halves>(chunk), I);
    }
#ifdef NUQ_ISA_AVX512
    // Each word lies within two neighbours of the chunk's 32-bit pieces.
    using W = Lanes<float>::Words;
    const W start = W{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * width;
    const __m512i pieces = _mm512_maskz_loadu_epi8(~uint64_t{0} >> (64 - kBytes), chunk);
    const auto piece = [pieces](W at) {
      return bit_cast<W>(_mm512_permutex2var_epi32(pieces, bit_cast<__m512i>(at), pieces));
    };
    const W low = piece(start / 32) >> start % 32;
    const W high = piece((start + 31) / 32) << (32 - start % 32) % 32;
    return bit_cast<I>(low | high);
#else
    I words{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      words[lane] = load<int32_t>(chunk + lane * width / 8) >> lane * width % 8;
    }
    return words;
#endif
  }

#ifdef NUQ_ISA_AVX2
  std::conditional_t<kBits == 4, ByteTable, Table<float, kBits>> table_;
#else
  Table<float, kBits> table_;
#endif
};

template <int kBits>
class Product {
  using Chunk = ChunkDecoder<kBits>;
  using V = Reals<float>;
  static constexpr int kLanes = Chunk::kLanes, kCodes = Chunk::kCodes;

 public:
  // As many inputs as share one decoding of the weights.
  static constexpr int kRows = 4;
  // As many rows of the matrix as share one reading of the inputs. Two need 32 registers.
  static constexpr int kOutputs = kVectorBytes == 64 ? 2 : 1;

  Product(const nuq_grid& grid, const uint8_t* packed)
      : grid_(grid),
        packed_(packed),
        chunks_(ceil_div(grid.row, kCodes)),
        runs_(runs_in_row(grid)) {
    const int64_t words = chunks_ * kLanes;
    memory_ =
        calloc(kLanes + kRows * chunks_ * kCodes + words + chunks_ + kOutputs * runs_ + 32, 4);
    if (memory_ == nullptr) return;
    inputs_ =
        reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory_) | (kVectorBytes - 1)) + 1);
    run_offsets_ = reinterpret_cast<int32_t*>(inputs_ + kRows * chunks_ * kCodes);
    first_runs_ = run_offsets_ + words;
    scales_ = reinterpret_cast<float*>(first_runs_ + chunks_);
    for (int64_t word = 0, run = 0; word < words; ++word) {
      run += word * Chunk::kWordCodes >= (run + 1) * grid.run && run + 1 < runs_;
      if (word % kLanes == 0) first_runs_[word / kLanes] = static_cast<int32_t>(run);
      run_offsets_[word] = static_cast<int32_t>(run - first_runs_[word / kLanes]);
    }
  }
  Product(const Product&) = delete;
  ~Product() { free(memory_); }

  bool has_memory() const { return memory_ != nullptr; }

  template <class Stored>
  void set_inputs(const Stored* x, int rows) {
    for (int row = 0; row < rows; ++row, x += grid_.row) {
      for (int64_t word = 0; word < grid_.row / Chunk::kWordCodes; ++word) {
        float* to = inputs_ + (word / kLanes * rows + row) * kCodes + word % kLanes;
        for (int j = 0; j < Chunk::kWordCodes; ++j) {
          to[j * kLanes] = widen(x[word * Chunk::kWordCodes + j]);
        }
      }
    }
    // Fewer rows lie closer together, so the padding of the last chunk may hold earlier inputs.
    for (int64_t word = grid_.row / Chunk::kWordCodes; word < chunks_ * kLanes; ++word) {
      for (int j = 0; j < rows * Chunk::kWordCodes; ++j) {
        inputs_[word / kLanes * rows * kCodes + j * kLanes + word % kLanes] = 0;
      }
    }
  }

  // The products of the inputs with some rows of the matrix, the last of which is the highest.
  void multiply(const int64_t (&outputs)[kOutputs], int rows, float (&sums)[kOutputs][kRows]) {
    for (int k = 0; k < kOutputs; ++k) {
      if (!has_levels_ || grid_.table_count > 1) {
        const int64_t table = outputs[k] * grid_.row / grid_.table_run % grid_.table_count;
        decoders_[k].set_levels(grid_.levels + table * grid_.level_count,
                                static_cast<int>(grid_.level_count));
      }
      const auto* scales = static_cast<const float*>(grid_.scale);
      memcpy(scales_ + k * runs_, scales + outputs[k] * runs_ % grid_.scale_count,
             runs_ * sizeof(float));
    }
    has_levels_ = true;
    if (rows == 1) dot<1>(outputs, sums);
    if (rows == 2) dot<2>(outputs, sums);
    if (rows == 3) dot<3>(outputs, sums);
    if (rows == 4) dot<4>(outputs, sums);
  }

 private:
  template <int kCount>
  __attribute__((noinline, flatten)) void dot(const int64_t (&outputs)[kOutputs],
                                              float (&out)[kOutputs][kRows]) const {
    // One input alone would wait for each multiply-add in turn.
    constexpr int kChains = kCount == 1 ? Chunk::kWordCodes / 2 / kOutputs : 1;
    V sums[kOutputs][kCount] = {};
    const uint8_t* from[kOutputs];
    for (int k = 0; k < kOutputs; ++k) from[k] = packed_ + outputs[k] * (grid_.row / 8 * kBits);
    const uint8_t* const end = packed_ + grid_.size / 8 * kBits;
    const bool chunks_share_scales = runs_ == 1 || grid_.run % kCodes == 0;
    const auto add = [&](int64_t chunk, auto codes) {
      const float* x = inputs_ + chunk * kCount * kCodes;
      V parts[kOutputs][kCount][kChains], levels[kOutputs][Chunk::kWordCodes];
      if constexpr (kOutputs == 2) {
        decoders_[1].decode(codes(1), [&](int j, V level) { levels[1][j] = level; });
      }
      decoders_[0].decode(codes(0), [&](int j, V level) {
        levels[0][j] = level;
#pragma GCC unroll 4
        for (int row = 0; row < kCount; ++row) {
          const V input = load<V>(x + row * kCodes + j * kLanes);
#pragma GCC unroll 2
          for (int k = 0; k < kOutputs; ++k) {
            V& part = parts[k][row][j / 2 % kChains];
            part = j % 2 == 0 && j / 2 < kChains ? levels[k][j] * input
                                                 : multiply_add(levels[k][j], input, part);
          }
        }
      });
      const auto offsets = load<Indices<float>>(run_offsets_ + chunk * kLanes);
#pragma GCC unroll 2
      for (int k = 0; k < kOutputs; ++k) {
        const float* scales = scales_ + k * runs_ + first_runs_[chunk];
        const V scale = chunks_share_scales ? broadcast(*scales) : look_up<kLanes>(scales, offsets);
#pragma GCC unroll 4
        for (int row = 0; row < kCount; ++row) {
          V* part = parts[k][row];
          for (int chain = 1; chain < kChains; ++chain) part[0] += part[chain];
          sums[k][row] = multiply_add(part[0], scale, sums[k][row]);
        }
      }
    };
    // Codes past the end of a row meet inputs of zero. Those past the matrix must not be read.
    const int64_t safe = lesser<int64_t>(chunks_, (end - from[kOutputs - 1] - 4) / Chunk::kBytes);
    // A model's weights come from memory. Those of the next outputs are fetched meanwhile.
    const int64_t ahead = kOutputs * (grid_.row / 8 * kBits);
    int64_t chunk = 0;
    for (; chunk < safe; ++chunk) {
      add(chunk, [&](int k) {
        const uint8_t* codes = from[k] + chunk * Chunk::kBytes;
        __builtin_prefetch(
            reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(codes) + ahead));
        return codes;
      });
    }
    for (; chunk < chunks_; ++chunk) {
      uint8_t copies[kOutputs][Chunk::kReach] = {};
      for (int k = 0; k < kOutputs; ++k) {
        const uint8_t* codes = from[k] + chunk * Chunk::kBytes;
        memcpy(copies[k], codes, lesser<int64_t>(end - codes, Chunk::kBytes));
      }
      add(chunk, [&](int k) { return copies[k]; });
    }
#pragma GCC unroll 2
    for (int k = 0; k < kOutputs; ++k) {
#pragma GCC unroll 4
      for (int row = 0; row < kCount; ++row) {
        out[k][row] = reduce_lanes<float>(sums[k][row], [](auto a, auto b) { return a + b; });
      }
    }
  }

  const nuq_grid& grid_;
  const uint8_t* const packed_;
  const int64_t chunks_, runs_;
  bool has_levels_ = false;
  Chunk decoders_[kOutputs];
  void* memory_;
  // Each output has runs_ scales. Lane i of a chunk takes the one at
  // first_runs_[chunk] + run_offsets_[chunk * kLanes + i].
  float *inputs_ = nullptr, *scales_ = nullptr;
  int32_t *first_runs_ = nullptr, *run_offsets_ = nullptr;
};

template <int kBits, class Stored>
void multiply_all(Product<kBits>& product, const nuq_grid& grid, int64_t first, int64_t end,
                  const nuq_product& operands) {
  constexpr int kRows = Product<kBits>::kRows, kOutputs = Product<kBits>::kOutputs;
  const auto* bias = static_cast<const Stored*>(operands.bias);
  const int64_t outputs = grid.size / grid.row;
  for (int64_t row = 0; row < operands.rows; row += kRows) {
    const int rows = static_cast<int>(lesser<int64_t>(kRows, operands.rows - row));
    product.set_inputs(static_cast<const Stored*>(operands.x) + row * grid.row, rows);
    Stored* out = static_cast<Stored*>(operands.out) + row * outputs;
    for (int64_t output = first; output < end; output += kOutputs) {
      int64_t chosen[kOutputs];  // An odd last one is computed twice.
      for (int k = 0; k < kOutputs; ++k) chosen[k] = lesser(output + k, end - 1);
      float sums[kOutputs][kRows] = {};
      product.multiply(chosen, rows, sums);
      for (int k = 0; k < kOutputs; ++k) {
        const float offset = bias ? widen(bias[chosen[k]]) : 0;
        for (int i = 0; i < rows; ++i) narrow(sums[k][i] + offset, out[i * outputs + chosen[k]]);
      }
    }
  }
}

static bool linear(const nuq_grid& grid, int64_t first, int64_t end, const uint8_t* packed,
                   const nuq_product& operands) {
  bool complete = false;
  with_bits(bits_for(grid.level_count), [&](auto width) {
    constexpr int bits = decltype(width)::value;
    Product<bits> product(grid, packed);
    const auto multiply = grid.dtype == NUQ_FLOAT32   ? multiply_all<bits, float>
                          : grid.dtype == NUQ_FLOAT16 ? multiply_all<bits, Half>
                                                      : multiply_all<bits, BFloat16>;
    complete = product.has_memory();
    if (complete) multiply(product, grid, first, end, operands);
  });
  return complete;
}

}  // namespace nuq::NUQ_ISA
