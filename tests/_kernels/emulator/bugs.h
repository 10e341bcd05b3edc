// Bugs that the variable BUG plants, to show that the tests would notice them. They sit in what the
// kernels call, and so hold for any kernel, however it is written.
#pragma once

#include <stdlib.h>
#include <string.h>

#include <type_traits>

namespace emulator {

// test_emulator.py lists these in the same order.
enum class Bug {
  kNone,
  kOverrun,
  kMisaligned,
  kLaneLeaves,
  kShortReduction,
  kWrongLane,
  kLostVote,
  kFragmentsSwap,
  kLateRun,
};

// A Bug's number, or the "line:file" of a barrier to leave out.
inline const char* const planted = getenv("BUG") ? getenv("BUG") : "0";
inline const char* const planted_file = strchr(planted, ':');
inline const Bug bug = planted_file ? Bug::kNone : static_cast<Bug>(atoi(planted));

inline bool is_missing(const char* file, int line) {
  return planted_file && line == atoi(planted) && strcmp(strrchr(file, '/'), planted_file + 1) == 0;
}

// A kernel's argument. With a bug, its input starts later than the host has checked.
template <class T>
T displaced(T argument) {
  using Value = std::remove_pointer_t<T>;
  if constexpr (std::is_pointer_v<T> && std::is_const_v<Value>) {
    if (bug == Bug::kOverrun) return argument + 16 / sizeof(Value);
    if (bug == Bug::kMisaligned) return argument + 1;
  }
  return argument;
}

}  // namespace emulator
