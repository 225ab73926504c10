#include "cuda/dispatch.cuh"
#include "cuda/epilogues.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

void linear(const Call& call, int* next_work, const Matrix& x, const ExpertMatrices& w,
            const Bias& bias, const Matrix& y) {
  visit_element(call.dtype, [&](auto element) {
    multiply_rows<decltype(element)>(call, next_work, x, w, ColumnBoxes(y.columns), bias,
                                     StoreEpilogue{{y}}, y);
  });
}

void sum_outer_products(const Call& call, int* next_work, const Matrix& left, const Matrix& right,
                        const ExpertMatrices& out) {
  const ColumnBoxes boxes(out.stored.columns);
  const WeightSchedule schedule{call.plan, boxes.tiles(), out.stored.rows};
  visit_element(call.dtype, [&](auto element) {
    launch_gemm(
        call.queue,
        Gemm<decltype(element), RowsAsDepthOfLines, RowsAsDepth, WeightSchedule, StoreEpilogue>{
            RowsAsDepthOfLines(left), RowsAsDepth(right), schedule, boxes, Bias{},
            StoreEpilogue{out}, Matrix{}, next_work});
  });
}

}  // namespace moefuse::cuda::sm90
