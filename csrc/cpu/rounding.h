// Rounds tiles onto their tables, by the fastest search that applies.
#pragma once

#include "cpu/draws.h"
#include "cpu/shortcut.h"
#include "cpu/table.h"
#include "cpu/tiles.h"
#ifdef NUQ_ISA_AVX2
#include "cpu/byte_search.h"
#endif

namespace nuq::NUQ_ISA {

#ifdef NUQ_ISA_AVX2
constexpr bool kHasByteSearch = true;
#else
constexpr bool kHasByteSearch = false;
class ByteSearch;
class ByteTable;
#endif
struct Unused {};

template <class Real, int kDepth>
class Rounder {
  using V = Reals<Real>;
  using Index = typename Lanes<Real>::Index;
  static constexpr int kLanes = Lanes<Real>::kCount;
  static constexpr bool kIsFloat = std::is_same_v<Real, float>;
  static constexpr bool kCanUseBytes = kHasByteSearch && kIsFloat && kDepth <= 4;
  static constexpr bool kCanShortcut = kIsFloat && (1 << kDepth) > kLongestPermute;
  // Fewer values than this do not repay the preparation of a shortcut.
  static constexpr int64_t kShortcutSize = 8 * kTile;

 public:
  Rounder(const nuq_grid& grid, int64_t size)
      : grid_(grid),
        table_values_(lesser(size, grid.table_run)),
        ahead_(grid.run > kTile && grid.run <= 16 * kTile ? grid.run : kTile) {}

  // Writes the chosen level times the scale if `out` holds reals, and otherwise the code.
  template <class Out>
  void round(const Tile<Real>& tile, const Real* x, Out* out) {
    if (tile.levels != levels_) prepare(tile.levels);
    if constexpr (kCanUseBytes) {
      if (use_bytes_ && tile.scales.runs_start_on(bytes_.kBlock))
        return round_by_bytes(tile, x, out);
    }
    if constexpr (kCanShortcut) {
      if (use_shortcut_) return round_after_search(shortcut_, tile, x, out);
    } else if constexpr (kIsFloat && kDepth == 8) {
      return round_after_search(table_, tile, x, out);
    }
    round_with(
        tile, out,
        [x, ahead = ahead_](int i, V scale) {
          prefetch(x + i, ahead);
          return load<V>(x + i) / divisor(scale);
        },
        [this](int, V scaled) { return table_.nearest(scaled); },
        [this](int, V scaled, V draw) { return table_.stochastic(scaled, draw); });
  }

 private:
  void prepare(const float* levels) {
    const int count = static_cast<int>(grid_.level_count);
    levels_ = levels;
    table_.prepare_search(levels, count, grid_.seed != nullptr);
    if constexpr (kCanUseBytes) {
      use_bytes_ = grid_.seed == nullptr && table_values_ >= kTile &&
                   bytes_.prepare(levels, table_.thresholds(), count);
    }
    if constexpr (kCanShortcut) {
      use_shortcut_ = table_values_ >= kShortcutSize && shortcut_.prepare(table_.thresholds());
    }
  }

  NUQ_INLINE void emit(Real* to, V scaled, V scale, Choice<Real> choice) {
    store(to, keep_nan(scaled, choice.level * scale));
  }
  NUQ_INLINE void emit(Index* to, V, V, Choice<Real> choice) { store(to, choice.code); }

  template <class Out>
  __attribute__((noinline, flatten)) void round_by_bytes(const Tile<Real>& tile, const Real* x,
                                                         Out* __restrict out) const {
    bytes_.round(tile, x, ahead_, out, [&](int begin, int end, Real number) {
      const V scale = broadcast(number);
      for (int i = begin; i < end; i += kLanes) {
        const V scaled = load<V>(x + i) / divisor(scale);
        emit(out + i, scaled, scale, table_.nearest(scaled));
      }
    });
  }

  template <class Searcher, class Out>
  void round_after_search(const Searcher& searcher, const Tile<Real>& tile, const Real* x,
                          Out* out) const {
    alignas(64) Real quotients[kTile];
    alignas(64) Index codes[kTile];
    tile.scales.for_each_vector(
        [&](int i, V scale) { store(quotients + i, load<V>(x + i) / divisor(scale)); });
    searcher.search(quotients, (tile.count + kLanes - 1) / kLanes * kLanes, codes);
    const auto code = [&](int i) { return load<Indices<Real>>(codes + i); };
    round_with(
        tile, out,
        [&](int i, V) {
          prefetch(x + i, ahead_);
          return load<V>(quotients + i);
        },
        [&](int i, V) { return Choice<Real>{code(i), table_.level(code(i))}; },
        [&](int i, V scaled, V draw) { return table_.stochastic_from(code(i), scaled, draw); });
  }

  template <class Out, class Divide, class Nearest, class Stochastic>
  __attribute__((noinline, flatten)) void round_with(const Tile<Real>& tile, Out* __restrict out,
                                                     Divide divide, Nearest nearest,
                                                     Stochastic stochastic) const {
    if (grid_.seed == nullptr) {
      tile.scales.for_each_vector([&](int i, V scale) {
        const V scaled = divide(i, scale);
        emit(out + i, scaled, scale, nearest(i, scaled));
      });
      return;
    }
    alignas(64) Real draws[kTile];
    fill_draws(*grid_.seed, tile.begin, tile.count, draws);
    tile.scales.for_each_vector([&](int i, V scale) {
      const V scaled = divide(i, scale);
      emit(out + i, scaled, scale, stochastic(i, scaled, load<V>(draws + i)));
    });
  }

  const nuq_grid& grid_;
  const int64_t table_values_;
  // A run may be measured before it is rounded. That pass would only wait for memory, so the
  // rounding of one run fetches the next.
  const int64_t ahead_;
  const float* levels_ = nullptr;
  bool use_bytes_ = false, use_shortcut_ = false;
  Table<Real, kDepth> table_;
  std::conditional_t<kCanUseBytes, ByteSearch, Unused> bytes_;
  std::conditional_t<kCanShortcut, Shortcut, Unused> shortcut_;
};

// Turns a tile's codes, one in each byte, into level * scale.
template <class Real, int kDepth>
class Decoder {
  static constexpr int kLanes = Lanes<Real>::kCount;
  static constexpr bool kCanUseBytes = kHasByteSearch && std::is_same_v<Real, float> && kDepth <= 4;

 public:
  void set_levels(const float* levels, int count) {
    table_.set_levels(levels, count);
    if constexpr (kCanUseBytes) bytes_.set_levels(levels, count);
  }

  // Whether each eight codes of a vector fit one word, so that they need no unpacking. With eight
  // lanes, a look-up by bytes is faster for 16 levels.
  static constexpr bool kCanReadWords =
      std::is_same_v<Real, float> &&
      ((kLanes == 8 && kDepth <= 3) || (kLanes == 16 && kDepth <= 4));

  // The tile starts at `packed`, and eight bytes after its last code are readable.
  __attribute__((noinline, flatten)) void decode_words(const Tile<Real>& tile,
                                                       const uint8_t* packed, int bits,
                                                       Real* __restrict out) const {
    Indices<Real> lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    const Indices<Real> shifts = lanes % 8 * bits;
    const int mask = (1 << bits) - 1;
    tile.scales.for_each_vector([&](int i, Reals<Real> scale) {
      Indices<Real> word = Indices<Real>{} + load<int32_t>(packed);
      if constexpr (kLanes == 16) word = lanes < 8 ? word : load<int32_t>(packed + bits);
      store(out + i, table_.level(word >> shifts & mask) * scale);
      packed += kLanes / 8 * bits;
    });
  }

  __attribute__((noinline, flatten)) void decode(const Tile<Real>& tile, const uint8_t* codes,
                                                 Real* __restrict out) const {
    if constexpr (kCanUseBytes) {
      if (tile.count % kVectorBytes == 0 && tile.scales.runs_start_on(kVectorBytes)) {
        return tile.scales.for_each_run([&](int begin, int end, Real scale) {
          for (int i = begin; i < end; i += kVectorBytes) bytes_.decode(codes + i, scale, out + i);
        });
      }
    }
    alignas(64) typename Lanes<Real>::Index wide[kTile + kLanes];
    for (int i = 0, count = tile.count + kLanes; i < count; ++i) {
      wide[i] = codes[i] & ((1 << kDepth) - 1);
    }
    tile.scales.for_each_vector([&](int i, Reals<Real> scale) {
      store(out + i, table_.level(load<Indices<Real>>(wide + i)) * scale);
    });
  }

 private:
  Table<Real, kDepth> table_;
  std::conditional_t<kCanUseBytes, ByteTable, Unused> bytes_;
};

}  // namespace nuq::NUQ_ISA
