// Enough of CUDA for a host compiler to build csrc/cuda unchanged, and run it on one CPU thread.
//
// Each CUDA thread is a fiber, which runs until a barrier or a shuffle stops it. A missing barrier
// therefore shows as a wrong result in one of the two orders, and a divergent one as an error.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <utility>

#include "bugs.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one after another.

struct dim3 {
  dim3(unsigned count = 1) : x(count) {}
  unsigned x;
};
inline dim3 threadIdx, blockIdx, gridDim;

extern "C" {
__attribute__((visibility("default"))) int emulator_runs_backwards = getenv("BACKWARDS") != nullptr;
__attribute__((visibility("default"))) int emulator_architecture = 90;
__attribute__((visibility("default"))) long emulator_launches = 0;
}

namespace emulator {

constexpr int kMaxThreads = 256, kWarp = 32, kStackBytes = 32 << 10;

struct Barrier {
  int arrived = 0, rounds = 0;
};

// The sanitizer follows only swapcontext, which asks the system for the signal mask and is slow.
#ifdef __SANITIZE_ADDRESS__
using Place = ucontext_t;
inline void jump(Place& from, Place& to) { swapcontext(&from, &to); }
[[noreturn]] inline void leave_for(Place& to) { setcontext(&to), abort(); }
#else
using Place = void* [5];
[[noreturn, gnu::noinline]] inline void leave_for(Place& to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] inline void jump(Place& from, Place& to) {
  if (!__builtin_setjmp(from)) leave_for(to);
}
#endif

struct Fiber {
  Place start, place;
  const Barrier* waits_for;
  int round;
  bool can_restart, started, done;
};

inline Place scheduler;
inline Fiber fibers[kMaxThreads];
alignas(64) inline char stacks[kMaxThreads][kStackBytes];
inline Barrier block_barrier, warp_barriers[kMaxThreads / kWarp];
// What lanes show each other. Two sets take turns, so that one barrier serves an exchange.
alignas(8) inline char offered[2][kMaxThreads][24];
inline int thread_count;
inline std::function<void()> kernel;

inline void wait(Barrier& barrier, int parties) {
  Fiber& self = fibers[threadIdx.x];
  self.waits_for = &barrier, self.round = barrier.rounds;
  if (++barrier.arrived == parties) barrier = {0, barrier.rounds + 1};
  jump(self.place, scheduler);
}

inline void finish_thread() {
  fibers[threadIdx.x].done = true;
  leave_for(scheduler);
}

inline void run_thread() {
#ifndef __SANITIZE_ADDRESS__
  fibers[threadIdx.x].can_restart = true;
  __builtin_setjmp(fibers[threadIdx.x].start);
#endif
  kernel();
  finish_thread();
}

[[gnu::noinline]] inline void start_afresh() {
  static ucontext_t first;
  getcontext(&first);
  first.uc_stack = {stacks[threadIdx.x], 0, kStackBytes};
  makecontext(&first, run_thread, 0);
  first.uc_stack = {};  // Or the sanitizer forgets the stack's guards at each switch.
#ifdef __SANITIZE_ADDRESS__
  jump(scheduler, first);
#else
  if (!__builtin_setjmp(scheduler)) setcontext(&first);
#endif
}

inline void resume(Fiber& fiber) {
  if (std::exchange(fiber.started, true)) return jump(scheduler, fiber.place);
  fiber.can_restart ? jump(scheduler, fiber.start) : start_afresh();
}

// Returns false if threads are left waiting for others that never come.
inline bool run_block() {
  block_barrier = {};
  for (Barrier& barrier : warp_barriers) barrier = {};
  for (Fiber& fiber : fibers) fiber.waits_for = nullptr, fiber.started = fiber.done = false;
  // Always the first thread that can run, so that one warp gets as far ahead as the barriers allow.
  for (int turn = 0; turn < thread_count; ++turn) {
    threadIdx.x = emulator_runs_backwards ? thread_count - 1 - turn : turn;
    Fiber& fiber = fibers[threadIdx.x];
    if (fiber.done || (fiber.waits_for && fiber.waits_for->rounds == fiber.round)) continue;
    resume(fiber);
    if (!fiber.done && fiber.waits_for->rounds != fiber.round) turn = -1;
  }
  for (int i = 0; i < thread_count; ++i) {
    if (!fibers[i].done) return false;
  }
  return true;
}

inline int lane() { return threadIdx.x % kWarp; }

inline void wait_for_warp() { wait(warp_barriers[threadIdx.x / kWarp], kWarp); }

// Waits until the whole warp has offered a value. Returns the function from a lane to its value.
template <class T>
auto exchange(const T& value) {
  static_assert(sizeof value <= sizeof offered[0][0]);
  if (bug == Bug::kLaneLeaves && lane() == 5) finish_thread();
  auto* const of_warp =
      offered[warp_barriers[threadIdx.x / kWarp].rounds % 2] + threadIdx.x - lane();
  memcpy(of_warp[lane()], &value, sizeof value);
  wait_for_warp();
  return [of_warp](int from) {
    T theirs;
    memcpy(&theirs, of_warp[from % kWarp], sizeof theirs);
    return theirs;
  };
}

// mma.m16n8k16, with the fragments of the PTX manual. `widen` reads a 16-bit number.
template <class Widen>
void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], Widen widen) {
  struct Fragments {
    uint16_t a[4][2], b[2][2];
  } own;
  memcpy(own.a, a, sizeof a), memcpy(own.b, b, sizeof b);
  const auto of_lane = exchange(own);
  for (int i = 0; i < 4; ++i) {
    const int row = lane() / 4 + 8 * (i / 2), column = lane() % 4 * 2 + i % 2;
    double sum = c[i];
    for (int holder = 0; holder < 4; ++holder) {
      const Fragments left = of_lane(row % 8 * 4 + holder), right = of_lane(column * 4 + holder);
      for (int half = 0; half < 2; ++half) {
        const int word = bug == Bug::kFragmentsSwap ? row / 8 * 2 + half : row / 8 + 2 * half;
        for (int k = 0; k < 2; ++k) sum += double{widen(left.a[word][k])} * widen(right.b[half][k]);
      }
    }
    c[i] = static_cast<float>(sum);
  }
}

}  // namespace emulator

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (!emulator::is_missing(file, line))
    emulator::wait(emulator::block_barrier, emulator::thread_count);
}

inline void __syncwarp(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (!emulator::is_missing(file, line)) emulator::wait_for_warp();
}

template <class T>
T __shfl_sync(unsigned, T value, int from) {
  return emulator::exchange(value)(from + (emulator::bug == emulator::Bug::kWrongLane));
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int lanes) {
  if (emulator::bug == emulator::Bug::kShortReduction && lanes == 1) return value;
  return emulator::exchange(value)(emulator::lane() ^ lanes);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto of_lane = emulator::exchange(vote);
  unsigned votes = 0;
  for (int lane = emulator::bug == emulator::Bug::kLostVote; lane < emulator::kWarp; ++lane)
    votes |= unsigned{of_lane(lane)} << lane;
  return votes;
}

template <class T>
void atomicAdd(T* to, T value) {
  *to += value;
}

inline int atomicCAS(int* to, int expected, int value) {
  const int old = *to;
  if (old == expected) *to = value;
  return old;
}

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  if (emulator::bug == emulator::Bug::kLateRun && a > 0) a -= 2;
  return __uint128_t{a} * b >> 64;
}
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __ffs(int value) { return __builtin_ffs(value); }

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure, cudaErrorInvalidConfiguration };
enum { cudaDevAttrMultiProcessorCount };
using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "a barrier was never passed" : "invalid configuration";
}
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
// A small device, so that even small tensors make threads stride.
inline cudaError_t cudaDeviceGetAttribute(int* count, int, int) { return *count = 3, cudaSuccess; }
template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, Kernel, int, int) {
  return *count = 1, cudaSuccess;
}

struct cudaFuncAttributes {
  int ptxVersion;
};
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  return attributes->ptxVersion = emulator_architecture, cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  ++emulator_launches;
  gridDim = config->gridDim;
  emulator::thread_count = config->blockDim.x;
  if (gridDim.x == 0 || config->blockDim.x > emulator::kMaxThreads)
    return cudaErrorInvalidConfiguration;
  emulator::kernel = [=] { kernel(emulator::displaced(arguments)...); };
  for (unsigned block = 0; block < gridDim.x; ++block) {
    blockIdx.x = emulator_runs_backwards ? gridDim.x - 1 - block : block;
    if (!emulator::run_block()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
