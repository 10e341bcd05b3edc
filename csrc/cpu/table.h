// A table of levels, laid out for a branch-free binary search in vector registers.
#pragma once

#include <type_traits>

#include "cpu/simd.h"

namespace nuq::NUQ_ISA {

// Calls body(depth) with a compile-time search depth that is enough for the table.
template <class Body>
NUQ_INLINE void with_depth(int64_t level_count, Body body) {
  if (level_count <= 4) return body(std::integral_constant<int, 2>{});
  if (level_count <= 8) return body(std::integral_constant<int, 3>{});
  if (level_count <= 16) return body(std::integral_constant<int, 4>{});
  if (level_count <= 64) return body(std::integral_constant<int, 6>{});
  body(std::integral_constant<int, 8>{});
}

template <class Real>
struct Choice {
  Indices<Real> code;
  Reals<Real> level;
};

// Holds the search in x / scale. Each step halves the candidates with one look-up and one compare.
template <class Real, int kDepth>
class Table {
  using V = Reals<Real>;
  using I = Indices<Real>;
  static constexpr int kSize = 1 << kDepth;

 public:
  // Codes past the last level give the last level, so no input reads out of bounds.
  void set_levels(const float* levels, int count) {
    for (int i = 0; i <= kSize; ++i) levels_[i] = levels[lesser(i, count - 1)];
  }

  // A value's code is the number of thresholds below it. For stochastic rounding those are the
  // inner levels, and the code is that of the lower neighbour.
  void prepare_search(const float* levels, int count, bool stochastic) {
    set_levels(levels, count);
    for (int i = 0; i <= kSize / 2; ++i) even_[i] = levels_[2 * i], odd_[i] = levels_[2 * i + 1];
    const int central = central_level(levels, count);
    for (int i = 0; i < kSize; ++i) {
      sorted_[i] = INFINITY;
      if (stochastic && i < count - 2) sorted_[i] = levels[i + 1];
      if (!stochastic && i < count - 1) sorted_[i] = nearest_threshold<Real>(levels, i, central);
    }
    for (int width = 1; width < kSize; width *= 2) {
      for (int node = 0; node < width; ++node) {
        tree_[width + node] = sorted_[(2 * node + 1) * (kSize / 2 / width) - 1];
      }
    }
  }

  const Real* thresholds() const { return sorted_; }

  NUQ_METHOD V level(I code) const { return look_up<kSize>(levels_, code); }

  NUQ_METHOD Choice<Real> nearest(V scaled) const {
    const I pair = descend<kDepth - 1>(scaled);
    const I odd = scaled > look_up<kSize / 2>(tree_ + kSize / 2, pair);
    const I code = pair + pair - odd;
    if constexpr (kDepth > 4) return {code, level(code)};
    // Both candidates load beside the last threshold, which shortens the dependency chain.
    const V even_level = look_up<kSize / 2>(even_, pair),
            odd_level = look_up<kSize / 2>(odd_, pair);
    return {code, odd ? odd_level : even_level};
  }

  NUQ_METHOD Choice<Real> stochastic(V scaled, V draw) const {
    const I pair = descend<kDepth - 1>(scaled);
    // The last threshold is one of the two neighbours, unless it is the table's padding.
    const V first = look_up<kSize / 2>(even_, pair), middle = look_up<kSize / 2>(odd_, pair);
    const V last = look_up<kSize / 2>(even_ + 1, pair);
    const I odd = (scaled > middle) & (last > middle);
    return choose(pair + pair - odd, odd ? middle : first, odd ? last : middle, scaled, draw);
  }

  NUQ_METHOD Choice<Real> stochastic_from(I below, V scaled, V draw) const {
    return choose(below, level(below), look_up<kSize>(levels_ + 1, below), scaled, draw);
  }

 protected:
  NUQ_INLINE Choice<Real> choose(I below, V lower, V upper, V scaled, V draw) {
    const I up = rounds_up(scaled, lower, upper, draw);
    return {below - up, up ? upper : lower};
  }

  // The leading kSteps bits of the number of thresholds below each value. True compares as -1.
  template <int kSteps>
  NUQ_METHOD I descend(V scaled) const {
    if constexpr (kSteps == 0) {
      return I{};
    } else {
      constexpr int width = 1 << (kSteps - 1);
      const I node = descend<kSteps - 1>(scaled);
      return node + node - (scaled > look_up<width>(tree_ + width, node));
    }
  }

  static constexpr int kPadded = kSize + 32;
  // Step s of the search compares with one of the thresholds tree_[2^s] to tree_[2^(s + 1) - 1].
  alignas(64) Real tree_[kPadded] = {};
  alignas(64) Real sorted_[kPadded] = {};
  alignas(64) Real levels_[kPadded] = {};
  alignas(64) Real even_[kPadded] = {};
  alignas(64) Real odd_[kPadded] = {};
};

// A table with one scale multiplied into its thresholds and levels. It searches in x itself, with
// the results of searching in x / scale, and spares each value a division and a multiplication.
template <int kDepth>
class ScaledTable : public Table<float, kDepth> {
  static constexpr int kSize = 1 << kDepth;

 public:
  void prepare_search(const float* levels, int count) {
    Table<float, kDepth>::prepare_search(levels, count, false);
    memcpy(even_source_, this->even_, sizeof even_source_);
    memcpy(odd_source_, this->odd_, sizeof odd_source_);
    for (int i = 0; i < kSize; ++i) {
      // A quotient rounds to at most a threshold up to halfway to the next float, and there too
      // if the threshold is even. That point has 25 bits, so its product with a scale is exact.
      const float threshold = this->tree_[i];
      const double halfway = (double{threshold} - just_below(-threshold)) / 2;
      bound_[i] = bit_cast<uint32_t>(threshold) & 1 ? halfway - fabs(halfway) * 0x1p-51 : halfway;
    }
    scale_ = NAN;
  }

  // For a finite scale other than zero. With a negative one, search for -x.
  void set_scale(float scale) {
    if (scale == scale_) return;
    scale_ = scale;
    for (int i = 0; i < kSize; ++i) {
      const double exact = bound_[i] * fabsf(scale);
      const auto nearest = static_cast<float>(exact);
      const int32_t bits = bit_cast<int32_t>(nearest), step_down = bits < 0 ? 1 : -1;
      this->tree_[i] = bit_cast<float>(bits + (nearest > exact ? step_down : 0));
    }
    for (int i = 0; i < kSize / 2; ++i) {
      this->even_[i] = even_source_[i] * scale;
      this->odd_[i] = odd_source_[i] * scale;
    }
  }

 private:
  float scale_ = NAN, even_source_[kSize / 2], odd_source_[kSize / 2];
  double bound_[kSize];
};

// For tables too long for registers: the leading 16 bits of a float give its code to within a few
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
