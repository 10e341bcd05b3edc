// Random signs and Hadamard transforms, as Reference.rotate defines them.
#pragma once

#include "cpu/hadamard.h"
#include "cpu/kernels.h"

namespace nuq::NUQ_ISA {

template <class Real>
class Rotator {
  using V = Reals<Real>;
  using I = Indices<Real>;
  using Index = typename Lanes<Real>::Index;
  static constexpr int kLanes = Lanes<Real>::kCount;
  using H = Hadamard<Real>;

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
      const V norm = broadcast(hadamard_norm<Real>(width));
      const Real* from = x + first;
      Real* to = out + first;
      if (job_.inverse) {
        for (int64_t i = 0; i < width; i += kLanes) {
          store(to + i, H::across(load<V>(from + i) * norm));
        }
        H::between_vectors(to, width);
        with_signs(first, width, pass, to, to, [](V value) { return value; });
      } else {
        with_signs(first, width, pass, from, to, [=](V v) { return H::across(v * norm); });
        H::between_vectors(to, width);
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
