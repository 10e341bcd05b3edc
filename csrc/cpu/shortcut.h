// A search for tables too long for registers.
#pragma once

#include "cpu/simd.h"

namespace nuq::NUQ_ISA {

// The leading 16 bits of a float give its code to within a few
// thresholds, so that two or three look-ups in memory replace eight.
class Shortcut {
  static constexpr int kKeys = 1 << 16, kHalf = kKeys / 2, kMostSteps = 4;

 public:
  // Returns false if the thresholds crowd too closely for it. The last must be infinite.
  bool prepare(const float* thresholds) {
    thresholds_ = thresholds;
    steps_ = 1;
    // In order of value, the keys run from kKeys - 1 down to kHalf, and then from 0 upwards.
    int next_rank = 0, crowd = 0;
    for (int code = 0;; ++code) {
      const int key = static_cast<int>(bit_cast<uint32_t>(thresholds[code] + 0.0f) >> 16);
      const int rank = key < kHalf ? kHalf + key : kKeys - 1 - key;
      crowd = rank < next_rank ? crowd + 1 : 1;
      steps_ = greater(steps_, crowd);
      const int negative_end = lesser(rank + 1, kHalf), positive_begin = greater(next_rank, kHalf);
      if (next_rank < negative_end) {
        memset(first_code_ + kKeys - negative_end, code, negative_end - next_rank);
      }
      if (positive_begin <= rank) {
        memset(first_code_ + positive_begin - kHalf, code, rank + 1 - positive_begin);
      }
      next_rank = rank + 1;
      if (thresholds[code] == INFINITY) break;
    }
    memset(first_code_ + next_rank - kHalf, 0, kKeys - next_rank);  // NaN
    return steps_ <= kMostSteps;
  }

  // Writes the number of thresholds below each value.
  void search(const float* scaled, int count, int32_t* __restrict codes) const {
    const auto step = [this](int code, float value) { return code + (value > thresholds_[code]); };
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      codes[i] = step(first_code_[load<uint16_t>(reinterpret_cast<const char*>(scaled + i) + 2)],
                      scaled[i]);
    }
    for (int pass = 1; pass < steps_; ++pass) {
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) codes[i] = step(codes[i], scaled[i]);
    }
  }

 private:
  const float* thresholds_;
  int steps_;
  uint8_t first_code_[kKeys];
};

}  // namespace nuq::NUQ_ISA
