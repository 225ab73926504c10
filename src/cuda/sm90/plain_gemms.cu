#include "cuda/dispatch.cuh"
#include "cuda/sm90/bulk_epilogues.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"
#include "cuda/store_epilogues.cuh"

namespace moefuse::cuda::sm90 {

void linear(const Call& call, int* next_work, const Matrix& x, const Weights& w, const Bias& bias,
            const Matrix& y) {
  visit_element(call.dtype, [&](auto element) {
    multiply_rows<decltype(element)>(call, next_work, x, w, ColumnBoxes(y.columns), bias,
                                     BulkStoreEpilogue{{y}}, y);
  });
}

void sum_outer_products(const Call& call, int* next_work, const Matrix& dy, const Matrix& x,
                        const WeightGradient& dw, bool in_runs) {
  // (dy^T x)^T = x^T dy: a transposed gradient is the same product with its operands swapped. But
  // only the left one can be gathered, and then the product may be the transpose of what is stored.
  const bool swapped = x.tokens != nullptr || (dw.matrices.transposed && dy.tokens == nullptr);
  const Matrix& left = swapped ? x : dy;
  const auto launch_with = [&](auto on_left, auto epilogue, const ProductScale& before_rounding) {
    visit_element(call.dtype, [&](auto element) {
      using T = decltype(element);
      const Mainloop16Bit<T, decltype(on_left), RowsAsDepth> operands{
          on_left, RowsAsDepth(swapped ? dy : x)};
      multiply_columns<T>(call, next_work, operands, dw, swapped, epilogue, before_rounding,
                          in_runs);
    });
  };
  using Gathered = GatheredAsDepthOfLines;
  using InPlace = RowsAsDepthOfLines;
  if (swapped != dw.matrices.transposed) {
    launch_with(Gathered(left, call.tokens), TransposingStoreEpilogue{dw.matrices}, {});
  } else if (left.tokens != nullptr) {
    launch_with(Gathered(left, call.tokens), BulkStoreEpilogue{dw.matrices}, {});
  } else if (dw.accumulate || dw.dtype != call.dtype) {
    launch_with(InPlace(left), AccumulateEpilogue{dw, {dy.amax, x.amax}}, {});
  } else {
    launch_with(InPlace(left), BulkStoreEpilogue{dw.matrices}, {dy.amax, x.amax});
  }
}

}  // namespace moefuse::cuda::sm90
