#include "cuda/dispatch.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"
#include "cuda/store_epilogues.cuh"

namespace moefuse::cuda::sm90 {

void linear(const Call& call, int* next_work, const Matrix& x, const Weights& w, const Bias& bias,
            const Matrix& y) {
  visit_element(call.dtype, [&](auto element) {
    multiply_rows<decltype(element)>(call, next_work, x, w, ColumnBoxes(y.columns), bias,
                                     StoreEpilogue{{y}}, y);
  });
}

void sum_outer_products(const Call& call, int* next_work, const Matrix& dy, const Matrix& x,
                        const WeightGradient& dw, bool in_runs) {
  // (dy^T x)^T = x^T dy: a transposed gradient is the same product with its operands swapped.
  const Matrix& left = dw.matrices.transposed ? x : dy;
  const Matrix& right = dw.matrices.transposed ? dy : x;
  const auto launch_with = [&](auto epilogue, const ProductScale& before_rounding) {
    visit_element(call.dtype, [&](auto element) {
      using T = decltype(element);
      const Mainloop16Bit<T, RowsAsDepthOfLines, RowsAsDepth> operands{RowsAsDepthOfLines(left),
                                                                       RowsAsDepth(right)};
      multiply_columns<T>(call, next_work, operands, dw, epilogue, before_rounding, in_runs);
    });
  };
  if (dw.accumulate || dw.dtype != call.dtype) {
    launch_with(AccumulateEpilogue{dw, {dy.amax, x.amax}}, {});
  } else {
    launch_with(StoreEpilogue{dw.matrices}, {dy.amax, x.amax});
  }
}

}  // namespace moefuse::cuda::sm90
