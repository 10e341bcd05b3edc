// Codes, one in each byte, to and from a stream of bits.
#pragma once

#include "cpu/kernels.h"
#include "cpu/table.h"

namespace nuq::NUQ_ISA {

constexpr int kWords = 32;

__attribute__((noinline)) static void pack(const uint8_t* __restrict codes, int64_t count, int bits,
                                           uint8_t* __restrict packed) {
  if (bits == 8) return static_cast<void>(memcpy(packed, codes, count));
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

__attribute__((noinline)) static void unpack(const uint8_t* __restrict packed, int64_t count,
                                             int bits, uint8_t* __restrict codes) {
  if (bits == 4) {
    for (int64_t i = 0; i < count / 2; ++i)
      codes[2 * i] = packed[i] & 15, codes[2 * i + 1] = packed[i] >> 4;
    if (count % 2) codes[count - 1] = packed[count / 2] & 15;
    return;
  }
  with_bits(bits, [=](auto width) {
    const int64_t bytes = (count * width + 7) / 8;
    int64_t i = 0;
    // Whole words are read only while they lie inside the input. The inner second loop vectorises.
    for (; 8 * (i + kWords + 8) <= count; i += kWords) {
      uint64_t words[kWords];
      for (int j = 0; j < kWords; ++j) words[j] = load<uint64_t>(packed + (i + j) * width);
      for (int j = 0; j < kWords; ++j) store(codes + 8 * (i + j), unpack_eight(words[j], width));
    }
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

// Packs the codes of consecutive tiles, which may end in mid-byte.
class CodeWriter {
  static constexpr int kBatch = 4 * kTile;

 public:
  // `first` is a multiple of 8.
  CodeWriter(uint8_t* packed, int64_t first, int bits)
      : to_(packed + first / 8 * bits), bits_(bits) {}

  template <class Index>
  __attribute__((noinline)) void add(const Index* __restrict codes, int count) {
    uint8_t* __restrict to = waiting_ + count_;
    for (int i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(codes[i]);
    count_ += count;
    if (count_ < kBatch) return;
    const int whole = count_ / 8;
    pack(waiting_, 8 * whole, bits_, to_);
    to_ += whole * bits_, count_ %= 8;
    memcpy(waiting_, waiting_ + 8 * whole, count_);
  }

  void finish() { pack(waiting_, count_, bits_, to_); }

 private:
  uint8_t* to_;
  int bits_, count_ = 0;
  alignas(64) uint8_t waiting_[kBatch + kTile];
};

}  // namespace nuq::NUQ_ISA
