// Adds values to a histogram. Threads add integers, so the sums do not depend on their order.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

using Limb = unsigned long long;

// A weight and a weighted sum in fixed point, each as a high and a low limb. The weight is in units
// of the heaviest. The sum is of offsets from the pivot, in units of their bin's power of two.
using Tally = Pack<Limb, 4>;

struct Binning {
  // A limb leaves room for the sum of all `size` terms, none of which exceeds 2.
  Binning(const nuq_histogram& histogram, int64_t size, double rounded_pivot)
      : into(histogram),
        mantissa_bits(static_cast<int>(histogram.mantissa_bits)),
        zero_bin(512 << mantissa_bits),
        limb_base(ldexp(1, 61 - bits_for(size))),
        pivot(rounded_pivot) {}

  __device__ double weight_unit() const {
    return 2 * without_mantissa(greater(*into.heaviest, 0x1p-1000));
  }

  __device__ int exponent(int bin) const { return greater(bin >> mantissa_bits & 255, 1) - 127; }

  __device__ static double power_of_two(int exponent) {
    return bit_cast<double>(uint64_t{static_cast<uint32_t>(1023 + exponent)} << 52);
  }

  __device__ void split(double term, Limb* limbs) const {
    const double whole = trunc(term * limb_base);
    limbs[0] = static_cast<long long>(whole);
    limbs[1] = static_cast<long long>((term * limb_base - whole) * limb_base);
  }

  __device__ double join(const Limb* limbs) const {
    const auto number = [](Limb limb) { return static_cast<double>(static_cast<long long>(limb)); };
    return (number(limbs[0]) + number(limbs[1]) / limb_base) / limb_base;
  }

  __device__ Limb* tally_of(int bin) const {
    return reinterpret_cast<Limb*>(into.tallies) + 4 * int64_t{bin};
  }

  nuq_histogram into;
  int mantissa_bits, zero_bin;
  double limb_base, pivot;
};

// Where all values weigh the same, the low limbs are zero.
__device__ __forceinline__ void add_limbs(Limb* to, const Limb* limbs) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (limbs[i] != 0) atomicAdd(to + i, limbs[i]);
  }
}

// The bins that a block meets first, in shared memory. Most values fall into a few octaves, so few
// additions have to go to the histogram itself.
struct BinCache {
  static constexpr int kSlots = 1024, kFree = -1;

  __device__ void clear() {
    for (int slot = threadIdx.x; slot < kSlots; slot += kThreads) {
      owner[slot] = kFree, tallies[slot] = {};
    }
  }

  __device__ bool add(int bin, bool negative, const Tally& more) {
    const int slot = (bin + negative * (kSlots / 2)) % kSlots;
    const int holder = atomicCAS(&owner[slot], kFree, bin);
    if (holder != kFree && holder != bin) return false;
    add_limbs(tallies[slot].item, more.item);
    return true;
  }

  int owner[kSlots];
  Tally tallies[kSlots];
};

template <class Stored>
NUQ_KERNEL tally(const __grid_constant__ Grid<Stored> grid, const Stored* x,
                 const __grid_constant__ Binning binning) {
  using Real = RealOf<Stored>;
  __shared__ BinCache cache;
  cache.clear();
  __syncthreads();

  const nuq_histogram& into = binning.into;
  const double per_unit = 1 / binning.weight_unit();
  // Half of a ReLU's outputs are zero. In one bin, they would all wait for each other.
  Tally of_zeros = {};
  Limb left_out = 0;
  for_each_pack(grid, [&](auto width, int64_t first, int64_t index) {
    constexpr int N = decltype(width)::kValue;
    const auto values = load<N>(x + first);
    const Real scale = divisor(grid.scale[index]);
    const double shared_weight = into.scale_weight[index];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real value = widen(values.item[i]), scaled = value / scale;
      const double weight = shared_weight * (into.value_weight ? into.value_weight[first + i] : 1);
      Tally own = {};
      binning.split(weight * per_unit, own.item);
      if (!is_ordinary<Stored>(value)) {
        ++left_out;
      } else if (scaled == 0) {
        of_zeros.item[0] += own.item[0], of_zeros.item[1] += own.item[1];
      } else {
        const int bin = bin_of(scaled, static_cast<Real>(binning.pivot), binning.mantissa_bits);
        const double offset =
            (scaled - binning.pivot) * Binning::power_of_two(-binning.exponent(bin));
        // Only an offset beyond the range of float32 is clamped.
        binning.split(weight * per_unit * greater(-2.0, lesser(2.0, offset)), own.item + 2);
        if (!cache.add(bin, bin >> (8 + binning.mantissa_bits), own)) {
          add_limbs(binning.tally_of(bin), own.item);
        }
      }
    }
  });

  for (int i = 0; i < 2; ++i) of_zeros.item[i] = warp_sum(of_zeros.item[i]);
  left_out = warp_sum(left_out);
  if (threadIdx.x % kWarp == 0) {
    add_limbs(binning.tally_of(binning.zero_bin), of_zeros.item);
    if (left_out != 0) atomicAdd(reinterpret_cast<Limb*>(into.left_out), left_out);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < BinCache::kSlots; slot += kThreads) {
    if (cache.owner[slot] == BinCache::kFree) continue;
    add_limbs(binning.tally_of(cache.owner[slot]), cache.tallies[slot].item);
  }
}

static NUQ_KERNEL add_tallies(const __grid_constant__ Binning binning) {
  for (int64_t i = thread_number(); i <= binning.zero_bin; i += thread_count()) {
    const int bin = static_cast<int>(i);
    const Limb* limbs = binning.tally_of(bin);
    if ((limbs[0] | limbs[1]) == 0) continue;
    const double unit = binning.weight_unit(), weight = binning.join(limbs);
    const double offsets = binning.join(limbs + 2) * Binning::power_of_two(binning.exponent(bin));
    binning.into.bins[2 * i] += weight * unit;
    if (bin == binning.zero_bin) continue;
    binning.into.bins[2 * i + 1] += (weight * binning.pivot + offsets) * unit;
  }
}

}  // namespace nuq
