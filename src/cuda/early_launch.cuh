// Kernels that start while the one before them still runs, from Hopper on. That hides the few
// microseconds of a launch, which count in decoding.
//
// Such a kernel must call wait_for_earlier_kernels() before it touches memory that they may still
// be using, and in at least one thread before it ends. As each waits for the one before, all
// earlier ones have then ended.
#pragma once

#include <cuda_runtime.h>

#include "cuda/runtime.hpp"

namespace moefuse::cuda {

__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// It starts once every thread block has called this or ended, so it takes no room that they need.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// How a kernel begins that can do nothing before the earlier ones have ended.
__device__ __forceinline__ void take_turn() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}

template <auto kKernel, class... Arguments>
void launch_early(LaunchShape shape, const Queue& queue, const Arguments&... arguments) {
  // It is the code that counts: a new GPU may be running Ampere's, which would not wait.
  const bool waits = once_per_device(queue.device, [] {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kKernel), "examining a kernel");
    return attributes.ptxVersion >= 90;
  });
  shape.starts_early = waits && queue.reserved_sms == 0;  // it would wait on just those SMs
  launch(kKernel, shape, queue, arguments...);
}

}  // namespace moefuse::cuda
