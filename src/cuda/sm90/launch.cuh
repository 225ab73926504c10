// The host side of gemm_kernel.
#pragma once

#include "core/blocks.hpp"
#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/call.hpp"
#include "cuda/runtime.hpp"
#include "cuda/schedule.hpp"
#include "cuda/sm90/fp8_operands.cuh"
#include "cuda/sm90/gemm_kernel.cuh"
#include "cuda/sm90/mainloop_16_bit.cuh"
#include "cuda/sm90/mainloop_fp8.cuh"
#include "cuda/sm90/operands.cuh"
#include "cuda/warp_plan.cuh"

namespace moefuse::cuda::sm90 {

// How many pairs of blocks the device runs at once. The first call also lets the kernel have its
// shared memory there.
template <class Gemm>
int resident_pairs(int device) {
  return once_per_device(device, [] {
    constexpr std::size_t kSharedBytes = sizeof(typename Gemm::Shared);
    allow_shared_bytes(gemm_kernel<Gemm>, kSharedBytes);
    const cudaLaunchConfig_t config{kPairSize, kBlockThreads, kSharedBytes, nullptr, nullptr, 0};
    int pairs = 0;
    check(cudaOccupancyMaxActiveClusters(&pairs, gemm_kernel<Gemm>, &config), "sizing the grid");
    return pairs;
  });
}

template <class Gemm>
void launch_gemm(const Queue& queue, const Gemm& gemm) {
  // A block fills an SM.
  const int pairs = resident_pairs<Gemm>(queue.device) - ceil_div(queue.reserved_sms, kPairSize);
  const dim3 blocks(kPairSize * larger(pairs, 1));
  launch(gemm_kernel<Gemm>, {blocks, kBlockThreads, sizeof(typename Gemm::Shared)}, queue, gemm);
}

// epilogue(w[e] x[r] + bias) for every row.
template <class T, class Epilogue>
void multiply_rows(const Call& call, int* next_work, const Matrix& x, const Weights& w,
                   const ColumnBoxes& boxes, const Bias& bias, const Epilogue& epilogue,
                   const Matrix& with_spare_rows) {
  using Schedule = RowSchedule<Padding::kOnTop, WarpPlan>;
  const Schedule schedule{{call.plan}, boxes.tiles(), w.parts[0].columns()};
  const auto launch_with = [&](auto weights) {
    using Mainloop = Mainloop16Bit<T, RowsAsLines, decltype(weights)>;
    const Mainloop mainloop{RowsAsLines(x), weights};
    launch_gemm(call.queue,
                Gemm<T, Mainloop, Schedule, Epilogue>{mainloop,
                                                      schedule,
                                                      boxes,
                                                      bias,
                                                      epilogue,
                                                      call.to_clear(with_spare_rows),
                                                      next_work,
                                                      {x.amax, w.parts[0].stored.amax}});
  };
  if (w.parts[0].transposed) {
    launch_with(ExpertWeights<Contiguous::kOutput>(w));
  } else {
    launch_with(ExpertWeights<Contiguous::kDepth>(w));
  }
}

// The same in FP8.
template <class T, class Epilogue>
void multiply_rows(const Call& call, int* next_work, const Blocks& x, const Weights& w,
                   const ColumnBoxes& boxes, const Bias& bias, const Epilogue& epilogue,
                   const Matrix& with_spare_rows) {
  using Mainloop = MainloopFp8<RowwiseBlocks, ScaledWeights>;
  using Schedule = RowSchedule<Padding::kBelow, WarpPlan>;
  const Schedule schedule{{call.plan}, boxes.tiles(), w.parts[0].columns()};
  launch_gemm(call.queue, Gemm<T, Mainloop, Schedule, Epilogue>{{{x}, ScaledWeights(w)},
                                                                schedule,
                                                                boxes,
                                                                bias,
                                                                epilogue,
                                                                call.to_clear(with_spare_rows),
                                                                next_work});
}

// epilogue(the sum over an expert's rows of left[r] right[r]^T), which is dw or if `swapped` its
// transpose.
template <class T, class Mainloop, class Epilogue>
void multiply_columns(const Call& call, int* next_work, const Mainloop& left_and_right,
                      const WeightGradient& dw, bool swapped, const Epilogue& epilogue,
                      const ProductScale& scale = {}, bool in_runs = false) {
  const ExpertMatrices product = swapped ? dw.matrices.transpose() : dw.matrices;
  const ColumnBoxes boxes(product.columns());
  const WeightSchedule schedule{call.plan, boxes.tiles(), product.rows(), dw.accumulate, in_runs};
  launch_gemm(call.queue,
              Gemm<T, Mainloop, WeightSchedule, Epilogue>{left_and_right, schedule, boxes, Bias{},
                                                          epilogue, Matrix{}, next_work, scale});
}

}  // namespace moefuse::cuda::sm90
