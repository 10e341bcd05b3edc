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

// Calls body(bits) with a compile-time width, which turns every shift and mask into a constant.
template <int kBits = 8, class Body>
void with_bits(int bits, Body body) {
  if (bits == kBits) return body(std::integral_constant<int, kBits>{});
  if constexpr (kBits > 1) with_bits<kBits - 1>(bits, body);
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

  void prepare_search(const float* levels, int count, bool stochastic) {
    set_levels(levels, count);
    last_code_ = count - 1;
    for (int i = 0; i <= kSize / 2; ++i) even_[i] = levels_[2 * i], odd_[i] = levels_[2 * i + 1];
    const int central = central_level(levels, count);
    for (int i = 0; i < kSize; ++i)
      sorted_[i] = threshold<Real>(levels, count, central, stochastic, i);
    for (int width = 1; width < kSize; width *= 2) {
      for (int node = 0; node < width; ++node) {
        tree_[width + node] = sorted_[(2 * node + 1) * (kSize / 2 / width) - 1];
      }
    }
  }

  const Real* thresholds() const { return sorted_; }

  NUQ_METHOD Real level(uint8_t code) const { return levels_[code]; }
  NUQ_METHOD V level(I code) const { return look_up<kSize>(levels_, code); }

  NUQ_METHOD Choice<Real> nearest(V scaled) const {
    const I pair = descend<kDepth - 1>(scaled);
    const V middle = look_up<kSize / 2>(tree_ + kSize / 2, pair);
    const I code = plus_one_above(pair + pair, scaled, middle);
    if constexpr (kDepth > 4) return {code, level(code)};
    // Both candidates load beside the last threshold, which shortens the dependency chain.
    const V even_level = look_up<kSize / 2>(even_, pair),
            odd_level = look_up<kSize / 2>(odd_, pair);
    return {code, scaled > middle ? odd_level : even_level};
  }

  NUQ_METHOD Choice<Real> stochastic(V scaled, V draw) const {
    const I pair = descend<kDepth - 1>(scaled);
    // The last threshold is itself one of the two neighbours.
    const V first = look_up<kSize / 2>(even_, pair), middle = look_up<kSize / 2>(odd_, pair);
    const V last = look_up<kSize / 2>(even_ + 1, pair);
    const auto choice =
        choose(plus_one_above(pair + pair, scaled, middle), scaled > middle ? middle : first,
               scaled > middle ? last : middle, scaled, draw);
    return {lesser(choice.code, I{} + last_code_), choice.level};
  }

  // Writes the number of thresholds below each value. The steps of a deep search wait for each
  // other, so from the fourth on each is a pass of its own.
  template <int kSteps = kDepth>
  void search(const Real* scaled, int count, typename Lanes<Real>::Index* __restrict codes) const {
    constexpr int width = 1 << (kSteps - 1);
    if constexpr (kSteps > 3) search<kSteps - 1>(scaled, count, codes);
    for (int i = 0; i < count; i += Lanes<Real>::kCount) {
      const V value = load<V>(scaled + i);
      const I node = kSteps > 3 ? load<I>(codes + i) : descend<2>(value);
      store(codes + i, plus_one_above(node + node, value, look_up<width>(tree_ + width, node)));
    }
  }

  NUQ_METHOD Choice<Real> stochastic_from(I below, V scaled, V draw) const {
    return choose(below, level(below), look_up<kSize>(levels_ + 1, below), scaled, draw);
  }

 private:
  // AVX-512 adds under a mask. Elsewhere a comparison is a vector, in which true is -1.
  NUQ_INLINE I plus_one_above(I code, V value, V limit) {
    if constexpr (kVectorBytes == 64) return value > limit ? code + 1 : code;
    return code - (value > limit);
  }

  NUQ_INLINE Choice<Real> choose(I below, V lower, V upper, V scaled, V draw) {
    const I up = rounds_up(scaled, lower, upper, draw);
    return {below - up, up ? upper : lower};
  }

  // The leading kSteps bits of the number of thresholds below each value.
  template <int kSteps>
  NUQ_METHOD I descend(V scaled) const {
    if constexpr (kSteps == 0) {
      return I{};
    } else {
      constexpr int width = 1 << (kSteps - 1);
      const I node = descend<kSteps - 1>(scaled);
      return plus_one_above(node + node, scaled, look_up<width>(tree_ + width, node));
    }
  }

  static constexpr int kPadded = kSize + 32;
  int last_code_ = 0;
  // Step s of the search compares with one of the thresholds tree_[2^s] to tree_[2^(s + 1) - 1].
  alignas(64) Real tree_[kPadded] = {};
  alignas(64) Real sorted_[kPadded] = {};
  alignas(64) Real levels_[kPadded] = {};
  alignas(64) Real even_[kPadded] = {};
  alignas(64) Real odd_[kPadded] = {};
};

}  // namespace nuq::NUQ_ISA
