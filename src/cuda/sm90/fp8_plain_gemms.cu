#include "cuda/dispatch.cuh"
#include "cuda/sm90/bulk_epilogues.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"
#include "cuda/store_epilogues.cuh"

namespace moefuse::cuda::sm90 {

void linear(const Call& call, int* next_work, const Blocks& x, const Weights& w, const Bias& bias,
            const Matrix& y) {
  visit_element(call.dtype, [&](auto element) {
    multiply_rows<decltype(element)>(call, next_work, x, w, ColumnBoxes(y.columns), bias,
                                     BulkStoreEpilogue{{y}}, y);
  });
}

// Blocks have no compute type, so a kernel rounds to that of dw.
void sum_outer_products(const Call& call, int* next_work, const Blocks& dy, const Blocks& x,
                        const WeightGradient& dw) {
  const bool swapped = dw.matrices.transposed;  // (dy^T x)^T = x^T dy
  const MainloopFp8<ColumnwiseBlocks, ColumnwiseBlocks> operands{{swapped ? x : dy},
                                                                 {swapped ? dy : x}};
  if (dw.accumulate || dw.dtype == DType::kFloat32) {
    multiply_columns<BFloat16>(call, next_work, operands, dw, swapped, AccumulateEpilogue{dw});
    return;
  }
  visit_element(dw.dtype, [&](auto element) {
    multiply_columns<decltype(element)>(call, next_work, operands, dw, swapped,
                                        BulkStoreEpilogue{dw.matrices});
  });
}

}  // namespace moefuse::cuda::sm90
