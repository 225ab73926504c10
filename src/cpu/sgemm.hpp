// The two FP32 matrix products under the CPU back end. Both run on the calling thread.
#pragma once

#include <cstddef>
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

constexpr int kPatchRows = 12;
constexpr int kPatchColumns = 32;
constexpr int kPackedColumns = 16;

// Of (column, k) in a factor that lies as [columns / kPackedColumns][depth][kPackedColumns].
constexpr std::ptrdiff_t packed_offset(std::ptrdiff_t column, std::ptrdiff_t k, int depth) {
  return (column / kPackedColumns * depth + k) * kPackedColumns + column % kPackedColumns;
}

// The same product, each sum taken in order of depth. A row's result then depends on that row
// alone, which a BLAS does not promise: OpenBLAS's AVX2 kernel, for one, rounds a row by its
// position in the block, whatever the block's size.
//
// It works on whole patches, so all three must have room for the shape rounded up to them. `a` is
// not transposed, and `b` lies as packed_offset() says.
void ordered_product(const ProductShape& shape, const Panel& a, const float* b, float* sums,
                     int stride);

}  // namespace moefuse::cpu
