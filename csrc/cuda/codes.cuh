// Kernels that write or read packed codes.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

// The bits of `count` codes from code `first` on, which must lie within eight bytes.
__device__ __forceinline__ uint64_t read_codes(const uint8_t* packed, int64_t first, int count,
                                               int bits) {
  const uint8_t* from = packed + (first * bits >> 3);
  const int skipped = first * bits & 7, bytes = (skipped + count * bits + 7) >> 3;
  const auto address = reinterpret_cast<uintptr_t>(from);
  uint64_t word = 0;
  if (bytes == 4 && address % 4 == 0) {
    word = load<1>(reinterpret_cast<const uint32_t*>(from)).item[0];
  } else if (bytes == 2 && address % 2 == 0) {
    word = load<1>(reinterpret_cast<const uint16_t*>(from)).item[0];
  } else if (bytes == 8 && address % 8 == 0) {
    word = load<1>(reinterpret_cast<const uint64_t*>(from)).item[0];
  } else {
    for (int i = 0; i < bytes; ++i) word |= uint64_t{from[i]} << 8 * i;
  }
  return word >> skipped;
}

__device__ __forceinline__ int code_in(uint64_t word, int i, int bits) {
  return static_cast<int>(word >> i * bits) & ((1 << bits) - 1);
}

// Writes the low `bytes` bytes of a word.
__device__ __forceinline__ void write_bytes(uint8_t* to, uint64_t word, int bytes) {
  const auto address = reinterpret_cast<uintptr_t>(to);
  if (bytes == 8 && address % 8 == 0) {
    *reinterpret_cast<uint64_t*>(to) = word;
  } else if (bytes == 4 && address % 4 == 0) {
    *reinterpret_cast<uint32_t*>(to) = static_cast<uint32_t>(word);
  } else {
    for (int i = 0; i < bytes; ++i) to[i] = static_cast<uint8_t>(word >> 8 * i);
  }
}

static NUQ_KERNEL pack(const uint8_t* codes, int64_t count, int bits, uint8_t* packed) {
  for (int64_t first = thread_number() * 8; first < count; first += thread_count() * 8) {
    const int length = static_cast<int>(lesser<int64_t>(8, count - first));
    const uint64_t word = pack_eight(read_codes(codes, first, length, 8), bits);
    write_bytes(packed + first / 8 * bits, word, (length * bits + 7) / 8);
  }
}

static NUQ_KERNEL unpack(const uint8_t* packed, int64_t count, int bits, uint8_t* codes) {
  for (int64_t first = thread_number() * 8; first < count; first += thread_count() * 8) {
    const int length = static_cast<int>(lesser<int64_t>(8, count - first));
    write_bytes(codes + first, unpack_eight(read_codes(packed, first, length, bits), bits), length);
  }
}

template <class Stored>
NUQ_KERNEL dequantize(const __grid_constant__ Grid<Stored> grid, const uint8_t* packed,
                      Stored* out) {
  for_each_pack(grid, [&](auto width, int64_t first, int64_t index) {
    constexpr int N = decltype(width)::kValue;
    const uint64_t word = read_codes(packed, first, N, grid.bits);
    const float* levels = grid.levels_at(first);
    const auto scale = grid.scale[index];
    Pack<Stored, N> result;
    for (int i = 0; i < N; ++i) {
      const RealOf<Stored> level =
          levels[lesser(code_in(word, i, grid.bits), grid.level_count - 1)];
      narrow(saturate<Stored>(level * scale), result.item[i]);
    }
    store(out + first, result);
  });
}

// The scales of a row of a product's weight, as they are stored.
class RowScales {
 public:
  template <class Stored>
  __device__ __forceinline__ void point_at(const Grid<Stored>& grid, int dtype, int64_t start) {
    first_ = reinterpret_cast<const uint16_t*>(grid.scale) +
             (grid.run_at(start).index << (dtype == NUQ_FLOAT32));
  }

  __device__ __forceinline__ uint32_t bits(int dtype, int64_t run) const {
    return dtype == NUQ_FLOAT32 ? reinterpret_cast<const uint32_t*>(first_)[run] : first_[run];
  }

  __device__ __forceinline__ static float value(int dtype, uint32_t bits) {
    if (dtype == NUQ_FLOAT16) return widen(Half{static_cast<uint16_t>(bits)});
    return bit_cast<float>(dtype == NUQ_FLOAT32 ? bits : bits << 16);
  }

 private:
  const uint16_t* first_;
};

// Writes one result of a product.
template <class Stored>
__device__ __forceinline__ void write_sum(const nuq_product& product, int64_t input, int64_t output,
                                          int64_t outputs, float sum) {
  const auto* bias = static_cast<const Stored*>(product.bias);
  if (product.gains) sum *= product.gains[input];
  narrow(sum + (bias ? widen(bias[output]) : 0),
         static_cast<Stored*>(product.out)[input * outputs + output]);
}

// Eight inputs, whether or not they start on 16 bytes.
template <class Stored>
__device__ __forceinline__ void read_inputs(const Stored* from, float (&inputs)[8]) {
  constexpr int N = kPackSize<Stored>;
  if (reinterpret_cast<uintptr_t>(from) % 16 != 0) {
    for (int i = 0; i < 8; ++i) inputs[i] = widen(from[i]);
    return;
  }
  for (int start = 0; start < 8; start += N) {
    const auto values = load<N>(from + start);
    for (int i = 0; i < N; ++i) inputs[start + i] = widen(values.item[i]);
  }
}

// Each warp takes a row of the matrix, and each lane eight of its codes at a time. Up to kRows
// inputs share one reading of the codes.
template <class Stored>
NUQ_KERNEL linear(const __grid_constant__ Grid<Stored> grid, const uint8_t* packed,
                  const __grid_constant__ nuq_product product) {
  constexpr int kRows = 4;
  __shared__ float tables[kThreads / kWarp][kMaxLevels];
  float* const table = tables[threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
  const int64_t columns = grid.row.value, outputs = grid.row.quotient(grid.size);
  const int scale_dtype = static_cast<int>(product.scale_dtype);

  for (int64_t output = thread_number() / kWarp; output < outputs;
       output += thread_count() / kWarp) {
    const int64_t start = output * columns;
    const float* levels = grid.levels_at(start);
    RowScales scales;
    scales.point_at(grid, scale_dtype, start);
    for (int i = lane; i < 1 << grid.bits; i += kWarp)
      table[i] = levels[lesser(i, grid.level_count - 1)];
    __syncwarp();
    for (int64_t row = 0; row < product.rows; row += kRows) {
      const Stored* x = static_cast<const Stored*>(product.x) + row * columns;
      const int rows = static_cast<int>(lesser<int64_t>(kRows, product.rows - row));
      float sums[kRows] = {};
      for (int64_t column = 8 * lane; column < columns; column += 8 * kWarp) {
        const uint64_t word = read_codes(packed, start + column, 8, grid.bits);
        const float scale =
            RowScales::value(scale_dtype, scales.bits(scale_dtype, grid.run.quotient(column)));
        float weights[8], inputs[8];
        for (int i = 0; i < 8; ++i) weights[i] = table[code_in(word, i, grid.bits)] * scale;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (r >= rows) break;
          read_inputs(x + r * columns + column, inputs);
          for (int i = 0; i < 8; ++i) sums[r] = fmaf(weights[i], inputs[i], sums[r]);
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r >= rows) break;
        const float sum = warp_sum(sums[r]);
        if (lane == 0) write_sum<Stored>(product, row + r, output, outputs, sum);
      }
    }
    __syncwarp();  // Only orders memory: the shuffles have already waited.
  }
}

}  // namespace nuq
