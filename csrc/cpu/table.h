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

template <class Real, int kDepth>
class Table {
  using V = Reals<Real>;
  using I = Indices<Real>;
  static constexpr int kSize = 1 << kDepth, kPadded = kSize + 32;

 public:
  // Codes past the last level give the last level, so no input reads out of bounds.
  void set_levels(const float* levels, int count) {
    for (int i = 0; i <= kSize; ++i) levels_[i] = levels[lesser(i, count - 1)];
  }

  void prepare_search(const float* levels, int count, bool stochastic) {
    if (levels == source_) return;
    source_ = levels;
    set_levels(levels, count);
    for (int i = 0; i < kSize / 2; ++i) even_[i] = levels_[2 * i], odd_[i] = levels_[2 * i + 1];
    const int central = central_level(levels, count);
    for (int step = 0; step < kDepth; ++step) {
      for (int node = 0; node < 1 << step; ++node) {
        const int i = ((2 * node + 1) << (kDepth - 1 - step)) - 1;
        Real threshold = INFINITY;
        if (stochastic && i < count - 2) threshold = levels[i + 1];
        if (!stochastic && i < count - 1) threshold = nearest_threshold<Real>(levels, i, central);
        tree_[(1 << step) + node] = threshold;
      }
    }
  }

  V level(I code) const { return look_up<kSize>(levels_, code); }

  Choice<Real> nearest(V scaled) const {
    const I pair = descend<kDepth - 1>(scaled);
    const I odd = scaled > look_up<kSize / 2>(tree_ + kSize / 2, pair);
    const I code = pair + pair - odd;
    // Both candidates load beside the last threshold, which shortens the dependency chain.
    if constexpr (kDepth > 4) return {code, level(code)};
    const V even_level = look_up<kSize / 2>(even_, pair), odd_level = look_up<kSize / 2>(odd_, pair);
    return {code, odd ? odd_level : even_level};
  }

  Choice<Real> stochastic(V scaled, V draw) const {
    const I below = descend<kDepth>(scaled);
    const V lower = level(below), upper = look_up<kSize>(levels_ + 1, below);
    const I up = rounds_up(scaled, lower, upper, draw);
    return {below - up, up ? upper : lower};
  }

 private:
  // The leading kSteps bits of the number of thresholds below each value. True compares as -1.
  template <int kSteps>
  __attribute__((always_inline)) I descend(V scaled) const {
    if constexpr (kSteps == 0) {
      return I{};
    } else {
      constexpr int width = 1 << (kSteps - 1);
      const I node = descend<kSteps - 1>(scaled);
      return node + node - (scaled > look_up<width>(tree_ + width, node));
    }
  }

  const float* source_ = nullptr;
  // Step s of the search compares with one of the thresholds tree_[2^s] to tree_[2^(s + 1) - 1].
  alignas(64) Real tree_[kPadded] = {};
  alignas(64) Real levels_[kPadded] = {};
  alignas(64) Real even_[kPadded] = {};
  alignas(64) Real odd_[kPadded] = {};
};

}  // namespace nuq::NUQ_ISA
