// The host side of gemm_kernel.
#pragma once

#include <map>
#include <mutex>

#include "core/views.hpp"
#include "cuda/call.hpp"
#include "cuda/runtime.hpp"
#include "cuda/schedule.hpp"
#include "cuda/sm90/gemm_kernel.cuh"
#include "cuda/sm90/operands.cuh"

namespace moefuse::cuda::sm90 {

// How many pairs of blocks the device runs at once. The first call also lets the kernel have its
// shared memory there.
template <class Gemm>
int resident_pairs(int device) {
  static std::mutex mutex;
  static std::map<int, int> by_device;
  const std::scoped_lock lock(mutex);
  if (const auto known = by_device.find(device); known != by_device.end()) return known->second;

  check(cudaFuncSetAttribute(gemm_kernel<Gemm>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(SharedStorage)),
        "reserving shared memory");
  const cudaLaunchConfig_t config{kPairSize, kBlockThreads, sizeof(SharedStorage),
                                  nullptr,   nullptr,       0};
  int pairs = 0;
  check(cudaOccupancyMaxActiveClusters(&pairs, gemm_kernel<Gemm>, &config), "sizing the grid");
  return by_device[device] = pairs;
}

template <class Gemm>
void launch_gemm(const Queue& queue, const Gemm& gemm) {
  const dim3 blocks(kPairSize * resident_pairs<Gemm>(queue.device));
  launch(gemm_kernel<Gemm>, {blocks, kBlockThreads, sizeof(SharedStorage)}, queue, gemm);
}

// epilogue(w[e] x[r] + bias) for every row.
template <class T, class Epilogue>
void multiply_rows(const Call& call, int* next_work, const Matrix& x, const Weights& w,
                   const ColumnBoxes& boxes, const Bias& bias, const Epilogue& epilogue,
                   const Matrix& with_spare_rows) {
  const RowSchedule schedule{call.plan, boxes.tiles(), w.parts[0].columns()};
  const auto launch_with = [&](auto weights) {
    launch_gemm(call.queue, Gemm<T, RowsAsLines, decltype(weights), RowSchedule, Epilogue>{
                                RowsAsLines(x), weights, schedule, boxes, bias, epilogue,
                                with_spare_rows, next_work});
  };
  if (w.parts[0].transposed) {
    launch_with(ExpertWeights<Contiguous::kOutput>(w));
  } else {
    launch_with(ExpertWeights<Contiguous::kDepth>(w));
  }
}

}  // namespace moefuse::cuda::sm90
