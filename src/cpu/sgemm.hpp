// The two FP32 matrix products under the CPU back end. Both run on the calling thread.
#pragma once

#include <cstdint>
#include <string>

namespace moefuse::cpu {

// A factor, logically [outputs, depth]. With `transposed` it lies in memory as [depth, outputs].
struct Panel {
  const float* data;
  int stride;
  bool transposed;
};

struct ProductShape {
  int rows;
  int columns;
  int depth;
};

// sums[rows, columns] += a b^T, by the BLAS.
void blas_product(const ProductShape& shape, const Panel& a, const Panel& b, float* sums,
                  int stride);

std::string blas_name();

// The same product, each sum taken in order of depth. A row's result then depends on that row
// alone, which a BLAS does not promise: OpenBLAS's AVX2 kernel, for one, rounds a row by its
// position in the block, whatever the block's size.
//
// It works on whole patches, so `a` and `sums` must have room for the shape rounded up to them.
// `a` is not transposed, and `b` is [column patches][depth][kPatchColumns].
constexpr int kPatchRows = 6;
constexpr int kPatchColumns = 16;
void ordered_product(const ProductShape& shape, const Panel& a, const float* b, float* sums,
                     int stride);

}  // namespace moefuse::cpu
