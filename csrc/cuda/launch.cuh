// Enqueues kernels on the caller's stream.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

bool failed(cudaError_t error) {
  if (error != cudaSuccess) last_error = error;
  return error != cudaSuccess;
}

// Launches at most the blocks that the device holds at once. Their threads stride over the work,
// so each block prepares its tables only once.
template <class... Parameters, class... Arguments>
int launch(const nuq_target* on, int64_t threads, void (*kernel)(Parameters...),
           Arguments... arguments) {
  if (on == nullptr) return NUQ_BAD_ARGUMENT;
  const int device = static_cast<int>(on->unit);
  int processors = 0, blocks_each = 0;
  if (failed(cudaSetDevice(device)) ||
      failed(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device)) ||
      failed(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_each, kernel, kThreads, 0))) {
    return NUQ_DEVICE_ERROR;
  }
  const int64_t blocks = lesser<int64_t>(ceil_div(threads, kThreads), processors * blocks_each);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(on->stream);
  return failed(cudaLaunchKernelEx(&config, kernel, arguments...)) ? NUQ_DEVICE_ERROR : NUQ_OK;
}

template <class Stored>
struct Call {
  static const Stored* in(const void* tensor) { return static_cast<const Stored*>(tensor); }
  static Stored* out(void* tensor) { return static_cast<Stored*>(tensor); }

  template <class Kernel, class... Arguments>
  int by_pack(Kernel kernel, Arguments... arguments) const {
    return launch(on, ceil_div(grid.size, kPackSize<Stored>), kernel, grid, arguments...);
  }
  template <class Kernel, class... Arguments>
  int by_run(Kernel kernel, Arguments... arguments) const {
    return launch(on, grid.runs * grid.team, kernel, grid, arguments...);
  }

  const nuq_target* on;
  Grid<Stored> grid;
};

// Returns body(call), with the grid's storage type. `tensors` are read or written in packs.
template <class Body, class... Tensors>
int dispatch(const nuq_target* on, const nuq_grid* grid, Body body, Tensors... tensors) {
  const bool aligned = ((reinterpret_cast<uintptr_t>(tensors) % 16 == 0) && ...);
  int status = NUQ_BAD_ARGUMENT;
  with_dtype(grid->dtype, [&](auto stored) {
    status = body(stored, Call<decltype(stored)>{on, {*grid, aligned}});
  });
  return status;
}

}  // namespace
}  // namespace nuq
