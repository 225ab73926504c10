#include "cpu/sgemm.hpp"

#include <cblas.h>

#include <cstddef>
#include <cstring>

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

namespace {

using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

// The sums of kRows rows by two vectors stay in registers.
template <class Lanes, int kRows>
[[gnu::always_inline]] inline void multiply_in_registers(const ProductShape& shape, const Panel& a,
                                                         const float* b, float* sums, int stride) {
  constexpr std::ptrdiff_t kLanes = sizeof(Lanes) / sizeof(float);
  static_assert(kPatchRows % kRows == 0 && kPatchColumns % (2 * kLanes) == 0);

  for (std::ptrdiff_t column = 0; column < shape.columns; column += 2 * kLanes) {
    const float* left_columns = b + packed_offset(column, 0, shape.depth);
    const float* right_columns = b + packed_offset(column + kLanes, 0, shape.depth);
    for (std::ptrdiff_t row = 0; row < shape.rows; row += kRows) {
      Lanes partial[kRows][2] = {};
      for (std::ptrdiff_t k = 0; k < shape.depth; ++k) {
        Lanes left;
        Lanes right;
        std::memcpy(&left, left_columns + k * kPackedColumns, sizeof(Lanes));
        std::memcpy(&right, right_columns + k * kPackedColumns, sizeof(Lanes));
        for (int i = 0; i < kRows; ++i) {
          const float factor = a.data[(row + i) * a.stride + k];
          partial[i][0] += factor * left;
          partial[i][1] += factor * right;
        }
      }
#pragma GCC unroll 24
      for (int i = 0; i < 2 * kRows; ++i) {
        float* target = sums + (row + i / 2) * stride + column + i % 2 * kLanes;
        Lanes total;
        std::memcpy(&total, target, sizeof(Lanes));
        total += partial[i / 2][i % 2];
        std::memcpy(target, &total, sizeof(Lanes));
      }
    }
  }
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] void multiply_with_avx512(const ProductShape& shape, const Panel& a,
                                                     const float* b, float* sums, int stride) {
  multiply_in_registers<Floats16, 12>(shape, a, b, sums, stride);
}

[[gnu::target("fma")]] void multiply_with_fma(const ProductShape& shape, const Panel& a,
                                              const float* b, float* sums, int stride) {
  multiply_in_registers<Floats8, 6>(shape, a, b, sums, stride);
}
#endif

}  // namespace

void ordered_product(const ProductShape& shape, const Panel& a, const float* b, float* sums,
                     int stride) {
  auto* multiply = multiply_in_registers<Floats8, 6>;
#ifdef __x86_64__
  if (__builtin_cpu_supports("fma")) multiply = multiply_with_fma;
  if (__builtin_cpu_supports("avx512f")) multiply = multiply_with_avx512;
#endif
  multiply(shape, a, b, sums, stride);
}

}  // namespace moefuse::cpu
