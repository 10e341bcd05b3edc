// Exact optimal levels by dynamic programming.
//
// Both roundings ask for the cheapest path of a fixed number of hops along a line of nodes. The
// cost of a hop obeys the quadrangle inequality, so the best start of a hop never moves left as its
// end moves right, and divide and conquer solves each hop in O(n log n).
#include <math.h>

#include <algorithm>
#include <new>
#include <vector>

#include "nuq.h"

namespace {

// Running moments about the weighted median, summed outwards from it. Summed from one end, a far
// outlier would swamp the digits that the bulk of the data needs.
struct Moments {
  Moments(const double* points, const double* weights, int count)
      : offset(count), mass(count + 1), first(count + 1), second(count + 1) {
    double total = 0;
    for (int i = 0; i < count; ++i) total += weights[i];
    int median = 0;
    for (double below = weights[0]; below < total / 2; below += weights[median]) ++median;
    centre = points[median];
    const auto extend = [&](int from, int to, int point, double sign) {
      const double x = offset[point] = points[point] - centre, weight = sign * weights[point];
      mass[to] = mass[from] + weight;
      first[to] = first[from] + weight * x;
      second[to] = second[from] + weight * x * x;
    };
    for (int i = median; i < count; ++i) extend(i, i + 1, i, 1);
    for (int i = median - 1; i >= 0; --i) extend(i + 1, i, i, -1);
  }

  double centre;
  std::vector<double> offset, mass, first, second;
};

// `cost(i, j)` prices a hop from node i to node j, for earliest[j] <= i < j.
template <class Cost>
class PathSolver {
 public:
  PathSolver(const std::vector<int>& earliest, Cost cost) : earliest_(earliest), cost_(cost) {}

  // The nodes of the cheapest path of `hops` hops from the first node to the last.
  std::vector<int> solve(int hops) {
    const int nodes = static_cast<int>(earliest_.size());
    std::vector<int> starts(static_cast<size_t>(hops) * nodes);
    before_.assign(nodes, 0);
    after_.assign(nodes, 0);
    int reached = 0;
    for (int hop = 0; hop < hops; ++hop) {
      const int latest_start = reached, hops_left = hops - 1 - hop;
      while (reached + 1 < nodes - hops_left && earliest_[reached + 1] <= latest_start) ++reached;
      start_ = starts.data() + static_cast<size_t>(hop) * nodes;
      fill(hops_left == 0 ? reached : hop + 1, reached, hop, latest_start);
      before_.swap(after_);
    }
    std::vector<int> path(hops + 1, nodes - 1);
    for (int hop = hops - 1; hop >= 0; --hop) {
      path[hop] = starts[static_cast<size_t>(hop) * nodes + path[hop + 1]];
    }
    return path;
  }

 private:
  // Solves the ends from `first` to `last`, whose best starts lie from `low` to `high`.
  void fill(int first, int last, int low, int high) {
    if (first > last) return;
    const int end = first + (last - first) / 2, stop = std::min(high, end - 1);
    int best_start = std::min(std::max(low, earliest_[end]), stop);
    double best = INFINITY;
    for (int i = best_start; i <= stop; ++i) {
      const double total = before_[i] + cost_(i, end);
      best_start = total < best ? i : best_start;
      best = total < best ? total : best;
    }
    after_[end] = best;
    start_[end] = best_start;
    fill(first, end - 1, low, best_start);
    fill(end + 1, last, best_start, high);
  }

  const std::vector<int>& earliest_;
  Cost cost_;
  std::vector<double> before_, after_;
  int* start_ = nullptr;
};

// Nodes are the gaps between points. A hop is a cell, which holds at most one pinned point.
void fit_nearest(const double* points, const Moments& m, const uint8_t* pinned, int count,
                 int level_count, double* levels) {
  std::vector<int> last_pin(count + 1, -1), earliest(count + 1, 0);
  for (int j = 1; j <= count; ++j) {
    last_pin[j] = pinned[j - 1] ? j - 1 : last_pin[j - 1];
    earliest[j] = pinned[j - 1] ? last_pin[j - 1] + 1 : earliest[j - 1];
  }
  const auto cost = [&](int i, int j) {
    if (j - i == 1) return 0.0;
    const double mass = m.mass[j] - m.mass[i], first = m.first[j] - m.first[i];
    const double second = m.second[j] - m.second[i];
    if (last_pin[j] < i) return mass > 0 ? second - first * first / mass : 0.0;
    const double pin = m.offset[last_pin[j]];
    return second - pin * (2 * first - pin * mass);
  };
  const std::vector<int> path = PathSolver(earliest, cost).solve(level_count);
  for (int cell = 0; cell < level_count; ++cell) {
    const int i = path[cell], j = path[cell + 1];
    const double mass = m.mass[j] - m.mass[i];
    const double mean = mass > 0 ? m.centre + (m.first[j] - m.first[i]) / mass : points[i];
    levels[cell] =
        last_pin[j] >= i ? points[last_pin[j]] : std::clamp(mean, points[i], points[j - 1]);
  }
}

// Nodes are the points. A hop joins two neighbouring levels, and skips no pinned point.
void fit_stochastic(const double* points, const Moments& m, const uint8_t* pinned, int count,
                    int level_count, double* levels) {
  std::vector<int> earliest(count, 0);
  for (int j = 1; j < count; ++j) earliest[j] = pinned[j - 1] ? j - 1 : earliest[j - 1];
  const auto cost = [&](int i, int j) {
    const double a = m.offset[i], b = m.offset[j];
    return (a + b) * (m.first[j] - m.first[i + 1]) - a * b * (m.mass[j] - m.mass[i + 1]) -
           (m.second[j] - m.second[i + 1]);
  };
  const std::vector<int> path = PathSolver(earliest, cost).solve(level_count - 1);
  for (int level = 0; level < level_count; ++level) levels[level] = points[path[level]];
}

}  // namespace

int nuq_optimal_levels(const double* points, const double* weights, const uint8_t* pinned,
                       int64_t count, int64_t level_count, int stochastic, double* levels) {
  if (!points || !weights || !pinned || !levels || level_count < 2 || count <= level_count ||
      count >= INT32_MAX) {
    return NUQ_BAD_ARGUMENT;
  }
  int64_t required = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!(weights[i] >= 0) || !isfinite(weights[i]) || !isfinite(points[i]))
      return NUQ_BAD_ARGUMENT;
    if (i > 0 && points[i - 1] >= points[i]) return NUQ_BAD_ARGUMENT;
    required += pinned[i] || (stochastic && (i == 0 || i == count - 1));
  }
  if (required > level_count) return NUQ_BAD_ARGUMENT;
  try {
    const Moments moments(points, weights, static_cast<int>(count));
    (stochastic ? fit_stochastic : fit_nearest)(points, moments, pinned, static_cast<int>(count),
                                                static_cast<int>(level_count), levels);
  } catch (const std::bad_alloc&) {
    return NUQ_NO_MEMORY;
  }
  return NUQ_OK;
}
