// Random signs and Hadamard transforms, as Reference.rotate defines them.
#pragma once

#include <utility>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace nuq::NUQ_ISA {

template <class Real>
class Rotator {
  using V = Reals<Real>;
  using I = Indices<Real>;
  using Index = typename Lanes<Real>::Index;
  static constexpr int kLanes = Lanes<Real>::kCount;
  using EachLane = std::make_integer_sequence<int, kLanes>;

 public:
  explicit Rotator(const nuq_rotation& job) : job_(job), key_(*job.seed) {}

  void rotate(int64_t run, const Real* x, Real* out) const {
    const RotatedRun parts(job_, run);
    // The first pass can read from x only if it covers the whole run.
    if (parts.width < parts.length) {
      memmove(out + parts.begin, x + parts.begin, parts.length * sizeof(Real));
      x = out;
    }
    for (int turn = 0; turn < parts.passes; ++turn, x = out) {
      const int pass = job_.inverse ? parts.passes - 1 - turn : turn;
      const int64_t first = parts.first(pass), width = parts.width;
      const V norm = broadcast(parts.norm<Real>());
      const Real* from = x + first;
      Real* to = out + first;
      if (job_.inverse) {
        for (int64_t i = 0; i < width; i += kLanes) store(to + i, across(load<V>(from + i) * norm));
        between_vectors(to, width);
        with_signs(first, width, pass, to, to, [](V value) { return value; });
      } else {
        with_signs(first, width, pass, from, to, [=](V value) { return across(value * norm); });
        between_vectors(to, width);
      }
    }
  }

 private:
  // to[i] = finish(from[i] with its random sign).
  template <class Finish>
  NUQ_METHOD void with_signs(int64_t first, int64_t width, int pass, const Real* from, Real* to,
                             Finish finish) const {
    I shifts{};
    for (int lane = 0; lane < kLanes; ++lane) shifts[lane] = lane;
    for (int64_t done = 0; done < width; done += kTile) {
      const int count = static_cast<int>(lesser<int64_t>(kTile, width - done));
      uint32_t words[kTile / kSignsInWord];
      for (int i = 0; i < count / kSignsInWord; ++i) {
        words[i] = sign_word(key_, first, pass, static_cast<uint32_t>(done / kSignsInWord + i));
      }
      for (int i = 0; i < count; i += kSignsInWord) {
        const I word = I{} + static_cast<Index>(words[i / kSignsInWord]);
        for (int j = 0; j < kSignsInWord; j += kLanes) {
          const I flips = ((word & (I{} + 1) << (shifts + j)) != 0) & bit_cast<I>(-V{});
          const V value = bit_cast<V>(load<I>(from + done + i + j) ^ flips);
          store(to + done + i + j, finish(value));
        }
      }
    }
  }

  template <int kGap, int... kLane>
  NUQ_INLINE V butterfly(V value, std::integer_sequence<int, kLane...>) {
    return V{value[kLane ^ kGap]...} + value * V{(kLane & kGap ? -1 : 1)...};
  }

  // The stages whose pairs lie in one vector.
  template <int kGap = 1>
  NUQ_INLINE V across(V value) {
    if constexpr (kGap < kLanes) return across<2 * kGap>(butterfly<kGap>(value, EachLane{}));
    return value;
  }

  // The other stages, up to three for each trip through the cache.
  static void between_vectors(Real* values, int64_t width) {
    int64_t gap = kLanes;
    for (; 8 * gap <= width && 16 * gap != width; gap *= 8) stages<8>(values, width, gap);
    for (; 4 * gap <= width; gap *= 4) stages<4>(values, width, gap);
    if (gap < width) stages<2>(values, width, gap);
  }

  template <int kCount>
  NUQ_INLINE void stages(Real* values, int64_t width, int64_t gap) {
    for (Real* block = values; block < values + width; block += kCount * gap) {
      for (Real* at = block; at < block + gap; at += kLanes) {
        V held[kCount];
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) held[i] = load<V>(at + i * gap);
#pragma GCC unroll 3
        for (int step = 1; step < kCount; step *= 2) {
#pragma GCC unroll 8
          for (int i = 0; i < kCount; ++i) {
            if (i & step) continue;
            const V a = held[i], b = held[i | step];
            held[i] = a + b, held[i | step] = a - b;
          }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) store(at + i * gap, held[i]);
      }
    }
  }

  const nuq_rotation& job_;
  const uint64_t key_;
};

static void rotate(const nuq_rotation& job, int64_t first_run, int64_t end_run, const void* x,
                   void* out) {
  with_real(job.dtype, [&](auto real) {
    using Real = decltype(real);
    const Rotator<Real> rotator(job);
    for (int64_t run = first_run; run < end_run; ++run) {
      rotator.rotate(run, static_cast<const Real*>(x), static_cast<Real*>(out));
    }
  });
}

}  // namespace nuq::NUQ_ISA
