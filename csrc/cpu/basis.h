// Takes rows into the basis of a packed matrix, or back.
#pragma once

#include "cpu/hadamard.h"
#include "cpu/kernels.h"

namespace nuq::NUQ_ISA {

template <class Stored>
class BasisChange {
  using V = Reals<float>;
  static constexpr int kLanes = Lanes<float>::kCount;

 public:
  explicit BasisChange(const nuq_basis& job) : job_(job) {}

  // At most kTile values of a row, from this column on.
  void change(const Stored* x, int64_t column, int count, Stored* out) {
    const bool transforms = job_.width > 1;
    if (transforms && job_.back) transform(x, count, out), x = out;
    if (job_.column_scale) scale(x, column, count, out), x = out;
    if (transforms && !job_.back) transform(x, count, out), x = out;
    if (x != out) memcpy(out, x, count * sizeof(Stored));
  }

 private:
  void scale(const Stored* x, int64_t column, int count, Stored* out) {
    const auto* scales = static_cast<const BFloat16*>(job_.column_scale) + column;
    widen_all(x, count, values_);
    for (int i = 0; i < count; ++i) values_[i] *= widen(scales[i]);
    narrow_all(values_, count, out);
  }

  void transform(const Stored* x, int count, Stored* out) {
    const int64_t width = job_.width;
    const V norm = broadcast(hadamard_norm<float>(width));
    widen_all(x, count, values_);
    store(values_ + count, V{});
    for (int i = 0; i < count; i += kLanes) {
      store(values_ + i, Hadamard<float>::across(load<V>(values_ + i) * norm, width));
    }
    for (int64_t i = 0; width > kLanes && i < count; i += width) {
      Hadamard<float>::between_vectors(values_ + i, width);
    }
    narrow_all(values_, count, out);
  }

  const nuq_basis& job_;
  alignas(64) float values_[kTile + kLanes];
};

static void change_basis(const nuq_basis& job, int64_t first_row, int64_t end_row, const void* x,
                         void* out) {
  with_product_dtype(job.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    BasisChange<Stored> tiles(job);
    for (int64_t start = first_row * job.columns; start < end_row * job.columns;
         start += job.columns) {
      for (int64_t column = 0; column < job.columns; column += kTile) {
        const int count = static_cast<int>(lesser<int64_t>(kTile, job.columns - column));
        tiles.change(static_cast<const Stored*>(x) + start + column, column, count,
                     static_cast<Stored*>(out) + start + column);
      }
    }
  });
}

}  // namespace nuq::NUQ_ISA
