// Multiplies a few inputs by a packed matrix. The lanes of a vector are columns of the matrix, and
// the inputs are put in the decoder's order once.
#pragma once

#include "cpu/chunk_decoder.h"
#include "cpu/product_parts.h"

namespace nuq::NUQ_ISA {

template <int kBits>
class RowProduct {
  using Chunk = ChunkDecoder<kBits>;
  using V = Reals<float>;
  static constexpr int kLanes = Chunk::kLanes, kCodes = Chunk::kCodes;
  // As many inputs as share one decoding of the weights.
  static constexpr int kRows = 4;
  // As many rows of the matrix as share one reading of the inputs. Two need 32 registers.
  static constexpr int kOutputs = kVectorBytes == 64 ? 2 : 1;
  // A panel of the matrix's rows passes over this many input values while the L1 cache holds them.
  static constexpr int kPanel = 16, kCachedInputs = 4096;

 public:
  RowProduct(const nuq_grid& grid, const uint8_t* packed, const nuq_product& operands)
      : grid_(grid),
        operands_(operands),
        packed_(packed),
        chunks_(ceil_div(grid.row, kCodes)),
        runs_(runs_in_row(grid)),
        inputs_(lesser<int64_t>(operands.rows, kRows) * chunks_ * kCodes),
        scales_(kPanel * runs_ + 32),
        first_runs_(chunks_),
        run_offsets_(chunks_ * kLanes) {}

  // Takes the inputs from `row` on. Returns false if there was no memory.
  bool multiply(int64_t row, int64_t first, int64_t end) {
    if (!inputs_.get() || !scales_.get() || !first_runs_.get() || !run_offsets_.get()) return false;
    find_runs();
    for (int k = 0; k < kOutputs; ++k) set_levels(k, first);
    for (; row < operands_.rows; row += kRows) {
      const int rows = static_cast<int>(lesser<int64_t>(kRows, operands_.rows - row));
      set_inputs(row, rows);
      for (int64_t output = first; output < end; output += kPanel) {
        const int count = static_cast<int>(lesser<int64_t>(kPanel, end - output));
        float sums[kPanel][kRows] = {};
        read_scales(grid_, operands_, output, count, scales_.get());
        if (rows == 1) panel<1>(output, count, sums);
        if (rows == 2) panel<2>(output, count, sums);
        if (rows == 3) panel<3>(output, count, sums);
        if (rows == 4) panel<4>(output, count, sums);
        write_sums(grid_, operands_, row, rows, output, count, sums[0], kRows);
      }
    }
    return true;
  }

 private:
  void find_runs() {
    int32_t *firsts = first_runs_.get(), *offsets = run_offsets_.get();
    for (int64_t word = 0, run = 0; word < chunks_ * kLanes; ++word) {
      run += word * Chunk::kWordCodes >= (run + 1) * grid_.run && run + 1 < runs_;
      if (word % kLanes == 0) firsts[word / kLanes] = static_cast<int32_t>(run);
      offsets[word] = static_cast<int32_t>(run - firsts[word / kLanes]);
    }
  }

  __attribute__((noinline)) void set_levels(int k, int64_t output) {
    const int64_t table = output * grid_.row / grid_.table_run % grid_.table_count;
    decoders_[k].set_levels(grid_.levels + table * grid_.level_count,
                            static_cast<int>(grid_.level_count));
  }

  void set_inputs(int64_t first, int rows) {
    for (int row = 0; row < rows; ++row) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        float values[kCodes] = {};
        read_floats(operands_.x, grid_.dtype, (first + row) * grid_.row + chunk * kCodes,
                    lesser<int64_t>(kCodes, grid_.row - chunk * kCodes), values);
        float* to = inputs_.get() + (chunk * rows + row) * kCodes;
        for (int lane = 0; lane < kLanes; ++lane) {
          for (int j = 0; j < Chunk::kWordCodes; ++j) {
            to[j * kLanes + lane] = values[lane * Chunk::kWordCodes + j];
          }
        }
      }
    }
  }

  template <int kCount>
  __attribute__((noinline, flatten)) void panel(int64_t first, int count, float (*sums)[kRows]) {
    // A table for each row is set up once, and so takes its row whole.
    const bool has_tables = grid_.table_count > 1;
    const int64_t step = has_tables ? chunks_ : kCachedInputs / (kCount * kCodes);
    for (int64_t chunk = 0; chunk < chunks_; chunk += step) {
      for (int i = 0; i < count; i += kOutputs) {
        int chosen[kOutputs];  // An odd last one is computed twice, and its second sum is not used.
        for (int k = 0; k < kOutputs; ++k) {
          chosen[k] = lesser(i + k, count - 1);
          if (has_tables) set_levels(k, first + chosen[k]);
        }
        dot<kCount>(first, chosen, chunk, lesser(chunk + step, chunks_), sums + i);
      }
    }
  }

  template <int kCount>
  void dot(int64_t first, const int (&chosen)[kOutputs], int64_t chunk, int64_t end_chunk,
           float (*out)[kRows]) const {
    // One input alone would wait for each multiply-add in turn.
    constexpr int kChains = kCount == 1 ? Chunk::kWordCodes / 2 / kOutputs : 1;
    const int64_t row_bytes = grid_.row / 8 * kBits;
    V sums[kOutputs][kCount] = {};
    const uint8_t* from[kOutputs];
    const float* row_scales[kOutputs];
    for (int k = 0; k < kOutputs; ++k) {
      from[k] = packed_ + (first + chosen[k]) * row_bytes;
      row_scales[k] = scales_.get() + chosen[k] * runs_;
    }
    const uint8_t* const end = packed_ + grid_.size / 8 * kBits;
    const bool chunks_share_scales = runs_ == 1 || grid_.run % kCodes == 0;
    const float* const inputs = inputs_.get();
    const int32_t *const firsts = first_runs_.get(), *const run_offsets = run_offsets_.get();
    const auto add = [&](auto codes) {
      const float* x = inputs + chunk * kCount * kCodes;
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
      const auto offsets = load<Indices<float>>(run_offsets + chunk * kLanes);
#pragma GCC unroll 2
      for (int k = 0; k < kOutputs; ++k) {
        const float* scales = row_scales[k] + firsts[chunk];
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
    const int64_t safe = lesser<int64_t>(end_chunk, (end - from[kOutputs - 1] - 4) / Chunk::kBytes);
    for (; chunk < safe; ++chunk) {
      add([&](int k) {
        const uint8_t* codes = from[k] + chunk * Chunk::kBytes;
        // A model's weights come from memory. Those of a later output are fetched meanwhile.
        prefetch(codes, 4 * row_bytes);
        return codes;
      });
    }
    for (; chunk < end_chunk; ++chunk) {
      uint8_t copies[kOutputs][Chunk::kReach] = {};
      for (int k = 0; k < kOutputs; ++k) {
        const uint8_t* codes = from[k] + chunk * Chunk::kBytes;
        memcpy(copies[k], codes, lesser<int64_t>(end - codes, Chunk::kBytes));
      }
      add([&](int k) { return copies[k]; });
    }
#pragma GCC unroll 2
    for (int k = 0; k < kOutputs; ++k) {
#pragma GCC unroll 4
      for (int row = 0; row < kCount; ++row) {
        out[k][row] += reduce_lanes<float>(sums[k][row], [](auto a, auto b) { return a + b; });
      }
    }
  }

  const nuq_grid& grid_;
  const nuq_product& operands_;
  const uint8_t* const packed_;
  const int64_t chunks_, runs_;
  Chunk decoders_[kOutputs];
  Scratch<float> inputs_, scales_;
  // Each output has runs_ scales. Lane i of a chunk takes the one at
  // first_runs_[chunk] + run_offsets_[chunk * kLanes + i].
  Scratch<int32_t> first_runs_, run_offsets_;
};

}  // namespace nuq::NUQ_ISA
