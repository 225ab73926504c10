#include "cpu/sgemm.hpp"

#include <cblas.h>

#include <cstddef>

namespace moefuse::cpu {

#ifdef MOEFUSE_BUNDLED_OPENBLAS
namespace {

// This copy of OpenBLAS is the library's own, and the back end brings the threads.
[[gnu::constructor]] void use_one_blas_thread() { scipy_openblas_set_num_threads(1); }

constexpr auto kSgemm = scipy_cblas_sgemm;

}  // namespace

std::string blas_name() {
  return std::string("OpenBLAS, ") + scipy_openblas_get_corename() + " kernels";
}
#else
constexpr auto kSgemm = cblas_sgemm;

std::string blas_name() { return "the system's BLAS"; }
#endif

void blas_product(const ProductShape& shape, const Panel& a, const Panel& b, float* sums,
                  int stride) {
  kSgemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
         b.transposed ? CblasNoTrans : CblasTrans, shape.rows, shape.columns, shape.depth, 1.0F,
         a.data, a.stride, b.data, b.stride, 1.0F, sums, stride);
}

// Products of 16-bit values are exact in FP32, so the clones agree bit for bit.
#ifdef __x86_64__
[[gnu::target_clones("fma", "default")]]
#endif
void ordered_product(const ProductShape& shape, const Panel& a, const float* b, float* sums,
                     int stride) {
  // A patch of sums stays in twelve registers.
  using Lanes [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
  constexpr int kVectors = kPatchColumns * sizeof(float) / sizeof(Lanes);

  for (std::ptrdiff_t column = 0; column < shape.columns; column += kPatchColumns) {
    const auto* b_patch = reinterpret_cast<const Lanes*>(b + column * shape.depth);
    for (std::ptrdiff_t row = 0; row < shape.rows; row += kPatchRows) {
      Lanes patch[kPatchRows][kVectors] = {};
      for (std::ptrdiff_t depth = 0; depth < shape.depth; ++depth) {
        for (int i = 0; i < kPatchRows; ++i) {
          const float factor = a.data[(row + i) * a.stride + depth];
          for (int j = 0; j < kVectors; ++j) patch[i][j] += factor * b_patch[depth * kVectors + j];
        }
      }
      for (int i = 0; i < kPatchRows; ++i) {
        auto* target = reinterpret_cast<Lanes*>(sums + (row + i) * stride + column);
        for (int j = 0; j < kVectors; ++j) target[j] += patch[i][j];
      }
    }
  }
}

}  // namespace moefuse::cpu
