// Adds a range of values to one thread's share of a histogram.
#pragma once

#include "cpu/tiles.h"

namespace nuq::NUQ_ISA {

template <class Stored>
class Accumulator {
  using Real = RealOf<Stored>;
  static constexpr int kZeroOctave = PartialHistogram::kOctaves - 1;
  // A tally holds a count above this bit, and below it the sum of the bits that the bin omits.
  static constexpr int kCountShift = 41, kLine = 16;
  static constexpr int64_t kMostTallied = int64_t{1} << 22;

 public:
  Accumulator(const nuq_grid& grid, const void* x, const nuq_histogram& histogram,
              PartialHistogram& part)
      : grid_(grid),
        x_(x),
        histogram_(histogram),
        part_(part),
        mantissa_bits_(static_cast<int>(histogram.mantissa_bits)) {}

  void add(int64_t begin, int64_t end) {
    if constexpr (std::is_same_v<Real, float>) {
      if (grid_.scale_count == 1 && histogram_.value_weight == nullptr && histogram_.pivot == 0) {
        for (; begin < end; begin += kMostTallied) tally(begin, lesser(begin + kMostTallied, end));
        return;
      }
    }
    weigh(begin, end);
  }

 private:
  void weigh(int64_t begin, int64_t end) {
    typedef double Moments __attribute__((vector_size(16)));
    Spread<double> weights(grid_, histogram_.scale_weight, begin);
    for_each_tile<Real>(grid_, begin, end, [&](const Tile<Real>& tile) {
      find_bins(tile, input_.read(x_, tile.begin, tile.count));
      double* const bins = part_.bins;
      const auto add_one = [&](int i, double weight) {
        double* const to = bins + size_t{bin_[i]} * 2;
        store(to, load<Moments>(to) + Moments{weight, weight * scaled_[i]});
      };
      weights.advance(tile.count);
      weights.for_each_run([&](int first, int last, double weight) {
        if (const double* own = histogram_.value_weight) {
          for (int i = first; i < last; ++i) add_one(i, weight * own[tile.begin + i]);
        } else {
          for (int i = first; i < last; ++i) add_one(i, weight);
        }
      });
    });
  }

  // Where all values weigh the same, one integer addition each is enough.
  void tally(int64_t begin, int64_t end) {
    const uint32_t omitted = (1u << (23 - mantissa_bits_)) - 1;
    uint64_t* const tallies = part_.tallies;
    const bool is_unscaled = *static_cast<const float*>(grid_.scale) == 1;
    for_each_tile<Real>(grid_, begin, end, [&](const Tile<Real>& tile) {
      const int count = tile.count;
      const float* values = input_.read(x_, tile.begin, count);
      if (!is_unscaled || !find_plain_bins(values, count)) {
        find_bins(tile, values);
        values = scaled_;
      }
      const auto add_one = [&](int i) {
        tallies[bin_[i]] += uint64_t{1} << kCountShift | (bit_cast<uint32_t>(values[i]) & omitted);
      };
      int i = 0;
      for (; i + kLine <= count; i += kLine) {
        prefetch(static_cast<const Stored*>(x_) + tile.begin + i, 2 * kTile);
#pragma GCC unroll 16
        for (int j = 0; j < kLine; ++j) add_one(i + j);
      }
      for (; i < count; ++i) add_one(i);
    });

    const double weight = *histogram_.scale_weight;
    for (int octave = 0; octave <= kZeroOctave; ++octave) {
      if (!part_.in_use[octave]) continue;
      const auto value = [&](uint32_t bin, uint32_t rest) -> double {
        return octave == kZeroOctave ? 0 : bit_cast<float>(bin << (23 - mantissa_bits_) | rest);
      };
      const uint32_t first = octave << mantissa_bits_;
      const double last_place = value(first, 1) - value(first, 0);
      for (uint32_t bin = first; bin < first + (1u << mantissa_bits_); ++bin) {
        if (tallies[bin] == 0) continue;
        const auto count = static_cast<double>(tallies[bin] >> kCountShift);
        const auto places = static_cast<double>(tallies[bin] % (uint64_t{1} << kCountShift));
        part_.bins[2 * bin] += weight * count;
        part_.bins[2 * bin + 1] += weight * (count * value(bin, 0) + places * last_place);
        tallies[bin] = 0;
      }
    }
  }

  // Fills scaled_ and bin_, and makes sure that those bins have been zeroed.
  void find_bins(const Tile<Real>& tile, const Real* values) {
    const int count = tile.count, mantissa_bits = mantissa_bits_;
    tile.scales.for_each_vector([&](int i, Reals<Real> scale) {
      store(scaled_ + i, load<Reals<Real>>(values + i) / divisor(scale));
    });
    constexpr uint32_t zero_bins = PartialHistogram::kZeroBins;
    const uint32_t zero_bin = kZeroOctave << mantissa_bits, discard_bin = zero_bin + zero_bins;
    const uint32_t magnitude = (256u << mantissa_bits) - 1;
    const auto pivot = static_cast<Real>(histogram_.pivot);
    uint32_t left_out = 0, least = magnitude, greatest = 0;
    for (int i = 0; i < count; ++i) {
      const bool counts = is_ordinary<Stored>(values[i]), is_zero = scaled_[i] == 0;
      const uint32_t own = bin_of(scaled_[i], pivot, mantissa_bits);
      bin_[i] = counts ? (is_zero ? zero_bin + i % zero_bins : own) : discard_bin;
      left_out += !counts;
      least = lesser(least, (own | -uint32_t{is_zero}) & magnitude);
      greatest = greater(greatest, own & magnitude);
    }
    part_.left_out += left_out;
    open_octaves(least >> mantissa_bits, greatest >> mantissa_bits);
  }

  // As find_bins(), for values that need no scale and no pivot. It gives up if one may not be
  // ordinary.
  bool find_plain_bins(const float* values, int count) {
    constexpr uint32_t zero_bins = PartialHistogram::kZeroBins;
    const uint32_t shift = 23 - mantissa_bits_, zero_bin = kZeroOctave << mantissa_bits_;
    uint32_t below_least = ~0u, greatest = 0;
    for (int i = 0; i < count; ++i) {
      const uint32_t bits = bit_cast<uint32_t>(values[i]), size = bits & 0x7fffffff;
      bin_[i] = size == 0 ? zero_bin + i % zero_bins : bits >> shift;
      below_least = lesser(below_least, size - 1);  // Zero wraps round, and so does not count.
      greatest = greater(greatest, size);
    }
    if (!is_ordinary<Stored>(-bit_cast<float>(greatest))) return false;
    open_octaves(below_least >> 23, greatest >> 23);
    return true;
  }

  void open_octaves(uint32_t first, uint32_t last) {
    open(kZeroOctave);
    for (uint32_t octave = first; octave <= last; ++octave) open(octave), open(octave + 256);
  }

  NUQ_METHOD void open(uint32_t octave) {
    if (part_.in_use[octave]) return;
    const size_t size = size_t{1} << mantissa_bits_;
    memset(part_.bins + 2 * octave * size, 0, 2 * size * sizeof(double));
    memset(part_.tallies + octave * size, 0, size * sizeof(uint64_t));
    part_.in_use[octave] = true;
  }

  const nuq_grid& grid_;
  const void* const x_;
  const nuq_histogram& histogram_;
  PartialHistogram& part_;
  const int mantissa_bits_;
  Staging<Stored> input_;
  alignas(64) Real scaled_[kTile];
  alignas(64) uint32_t bin_[kTile];
};

}  // namespace nuq::NUQ_ISA
