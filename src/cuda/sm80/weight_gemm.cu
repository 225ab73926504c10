// The kernels that sum over the batch's rows: weight gradients.
#include "cuda/dispatch.cuh"
#include "cuda/sm80/gemm_kernel.cuh"
#include "cuda/sm80/gemms.hpp"
#include "cuda/sm80/operands.cuh"
#include "cuda/store_epilogues.cuh"

namespace moefuse::cuda::sm80 {
namespace {

template <class T, class A = RowsAsDepth, class B = RowsAsDepth>
using OnRows = Mainloop<Wide, T, A, B>;
template <class T>
using GatheringLeft = OnRows<T, GatheredAsDepth, RowsAsDepth>;
template <class T>
using GatheringRight = OnRows<T, RowsAsDepth, GatheredAsDepth>;
using OnBlocks = BroadcastMainloop<Wide, BlocksAsLines<true>, BlocksAsLines<true>>;
using Mainloops =
    OneOf<OnRows<BFloat16>, OnRows<Float16>, GatheringLeft<BFloat16>, GatheringLeft<Float16>,
          GatheringRight<BFloat16>, GatheringRight<Float16>, OnBlocks>;

// One kernel writes every type of gradient. It stores its sums unrounded to shared memory for that,
// which costs a tile this long little.
using WeightGemm = Gemm<Wide, BFloat16, Mainloops, WeightSchedule, OneOf<AccumulateEpilogue>>;

void multiply_columns(const Call& call, const Mainloops& mainloop, const WeightGradient& dw,
                      const ProductScale& scale = {}, bool in_runs = false) {
  const ColumnBoxes boxes(dw.matrices.stored.columns);
  const WeightSchedule schedule{call.plan, boxes.tiles(), dw.matrices.stored.rows, dw.accumulate,
                                in_runs};
  launch_gemm(call.queue,
              WeightGemm{mainloop, schedule, boxes, {}, {}, AccumulateEpilogue{dw, scale}},
              schedule.work_items());
}

}  // namespace

// (dy^T x)^T = x^T dy: a transposed gradient is the same product with its operands swapped.

void sum_outer_products(const Call& call, const Matrix& dy, const Matrix& x,
                        const WeightGradient& dw, bool in_runs) {
  const RowsAsDepth left{dw.matrices.transposed ? x : dy};
  const RowsAsDepth right{dw.matrices.transposed ? dy : x};
  visit_element(call.dtype, [&](auto element) {
    using T = decltype(element);
    Mainloops mainloop = OnRows<T>{left, right};
    if (left.rows.tokens != nullptr) mainloop = GatheringLeft<T>{{left}, right};
    if (right.rows.tokens != nullptr) mainloop = GatheringRight<T>{left, {right}};
    multiply_columns(call, mainloop, dw, {dy.amax, x.amax}, in_runs);
  });
}

void sum_outer_products(const Call& call, const BroadcastBlocks& dy, const BroadcastBlocks& x,
                        const WeightGradient& dw) {
  const bool swap = dw.matrices.transposed;
  multiply_columns(call, OnBlocks{{{swap ? x : dy}, {swap ? dy : x}}, !call.power_of_two}, dw);
}

}  // namespace moefuse::cuda::sm80
