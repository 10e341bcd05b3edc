// Sets of positions as bitmaps: marking large values, and moving the marked ones. Memory bounds
// these loops, so one build serves every instruction set.
#include <cmath>

#include "cpu/dispatch.h"

namespace nuq {
namespace {

// Parts depend on the size alone, so sums do not depend on the number of threads.
constexpr int64_t kWord = 64, kMostParts = 64;

class Parts {
 public:
  explicit Parts(int64_t size)
      : size_(size), count_(lesser(ceil_div(size, kGrain), kMostParts)) {}

  // Calls body(part, begin, end). Each begins on a word of the bitmap.
  template <class Body>
  int for_each(Body body) const {
    const int64_t length = ceil_div(ceil_div(size_, count_), kWord) * kWord;
    return parallel(count_, 1, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) body(i, i * length, lesser((i + 1) * length, size_));
    });
  }

 private:
  const int64_t size_, count_;
};

// The 64 bits from `begin`, of which those from `end` on are zero.
inline uint64_t word_at(const uint8_t* bitmap, int64_t begin, int64_t end) {
  uint64_t word = 0;
  if (end - begin >= kWord) return memcpy(&word, bitmap + begin / 8, 8), word;
  memcpy(&word, bitmap + begin / 8, ceil_div(end - begin, 8));
  return word & ((uint64_t{1} << (end - begin)) - 1);
}

// Marks 64 values, and adds the others' magnitudes to `rest`.
template <class Real>
inline uint64_t mark_word(const Real* x, Real threshold, Real& rest) {
  constexpr int kSums = 8;
  uint8_t marks[kWord];
  Real others[kWord], sums[kSums] = {};
  for (int i = 0; i < kWord; ++i) {
    const Real size = std::fabs(x[i]);
    marks[i] = size > threshold;
    others[i] = size > threshold ? 0 : size;
  }
  uint64_t word = 0;
  for (int i = 0; i < kWord; i += kSums) {
    for (int j = 0; j < kSums; ++j) sums[j] += others[i + j];
    uint64_t eight;
    memcpy(&eight, marks + i, 8);
    word |= eight * 0x0102040810204080 >> 56 << i;  // The product gathers the bytes' lowest bits.
  }
  for (const Real sum : sums) rest += sum;
  return word;
}

template <class Real>
int mark_above(const Real* x, nuq_marking& job) {
  int64_t counts[kMostParts] = {};
  double means[kMostParts] = {};
  const auto threshold = static_cast<Real>(job.threshold);
  const double share = 1.0 / static_cast<double>(job.size);
  uint8_t* const bitmap = job.bitmap;
  const int status = Parts(job.size).for_each([&](int64_t part, int64_t begin, int64_t end) {
    int64_t count = 0;
    double mean = 0;
    for (; begin < end; begin += kWord) {
      Real rest = 0;
      uint64_t word;
      if (end - begin >= kWord) {
        word = mark_word(x + begin, threshold, rest);
        memcpy(bitmap + begin / 8, &word, 8);
      } else {
        Real padded[kWord] = {};
        memcpy(padded, x + begin, (end - begin) * sizeof(Real));
        word = mark_word(padded, threshold, rest);
        memcpy(bitmap + begin / 8, &word, ceil_div(end - begin, 8));
      }
      count += __builtin_popcountll(word);
      mean += rest * share;
    }
    counts[part] = count, means[part] = mean;
  });
  job.count = 0, job.rest = 0;
  for (int part = 0; part < kMostParts; ++part) job.count += counts[part], job.rest += means[part];
  return status;
}

// Calls move(position, rank) for each marked position.
template <class Move>
int move_marked(const nuq_selection& job, const int64_t* ranks, Move move) {
  const uint8_t* const bitmap = job.bitmap;
  return Parts(job.size).for_each([=](int64_t part, int64_t begin, int64_t end) {
    for (int64_t rank = ranks[part]; begin < end; begin += kWord) {
      for (uint64_t word = word_at(bitmap, begin, end); word; word &= word - 1) {
        move(begin + __builtin_ctzll(word), rank++);
      }
    }
  });
}

template <class Item>
int move_items(const nuq_selection& job, const int64_t* ranks) {
  auto *all = static_cast<Item*>(job.all), *marked = static_cast<Item*>(job.marked);
  if (job.scatters) return move_marked(job, ranks, [=](auto i, auto k) { all[i] = marked[k]; });
  return move_marked(job, ranks, [=](auto i, auto k) { marked[k] = all[i]; });
}

}  // namespace
}  // namespace nuq

using namespace nuq;

int nuq_mark_above(const void* x, nuq_marking* job) {
  if (!x || !job || !job->bitmap || job->size < 1 || !(job->threshold >= 0)) return NUQ_BAD_ARGUMENT;
  if (job->dtype == NUQ_FLOAT32) return mark_above(static_cast<const float*>(x), *job);
  if (job->dtype == NUQ_FLOAT64) return mark_above(static_cast<const double*>(x), *job);
  return NUQ_BAD_ARGUMENT;
}

int nuq_move_marked(const nuq_selection* job, int64_t* found) {
  if (!job || !job->bitmap || !found || job->size < 1) return NUQ_BAD_ARGUMENT;
  int64_t ranks[kMostParts + 1] = {};
  const int status = Parts(job->size).for_each([&](int64_t part, int64_t begin, int64_t end) {
    int64_t count = 0;
    for (; begin < end; begin += kWord) count += __builtin_popcountll(word_at(job->bitmap, begin, end));
    ranks[part + 1] = count;
  });
  for (int part = 0; part < kMostParts; ++part) ranks[part + 1] += ranks[part];
  *found = ranks[kMostParts];
  if (status != NUQ_OK || !job->marked) return status;
  if (*found != job->count) return NUQ_BAD_ARGUMENT;
  if (!job->all) {
    auto* positions = static_cast<int64_t*>(job->marked);
    return move_marked(*job, ranks, [=](int64_t i, int64_t k) { positions[k] = i; });
  }
  if (job->item_size == 1) return move_items<uint8_t>(*job, ranks);
  if (job->item_size == 4) return move_items<uint32_t>(*job, ranks);
  return job->item_size == 8 ? move_items<uint64_t>(*job, ranks) : NUQ_BAD_ARGUMENT;
}
