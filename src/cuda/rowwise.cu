#include "cuda/rowwise.hpp"

#include <cstdint>

#include "core/integers.hpp"
#include "cuda/dispatch.cuh"
#include "cuda/glu.cuh"
#include "cuda/vector.cuh"
#include "numerics/row_scalars.hpp"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWarpColumns = kWarpSize * kVectorElements;

LaunchShape warp_per_row(int rows) { return {dim3(ceil_div(rows, kWarps)), kThreads}; }

__device__ int row_of_warp() {
  return static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarpSize);
}

template <class Glu>
__global__ void activate_kernel(Plan plan, Glu glu, RowScalars probs, Matrix z, Matrix h) {
  const int row = row_of_warp();
  if (row >= plan.live_rows()) return;
  const float scale = load_scale(probs, row);
  for (int column = lane_index() * kVectorElements; column < h.columns; column += kWarpColumns) {
    const Vector* pair = vector_at(z, row, glu.vector_layout().gate_column(column));
    *vector_at(h, row, column) = glu.forward({pair[0], pair[glu.vectors_to_second()]}, scale);
  }
}

template <class T>
__global__ void dot_rows_kernel(Plan plan, Matrix dy, Matrix bias, RowScalars out) {
  const int row = row_of_warp();
  if (row >= dy.rows) return;
  const int expert = plan.find_expert([row](const ExpertStart& start) { return start.row <= row; });
  const int columns = expert < plan.experts ? dy.columns : 0;
  float sum = 0.0F;
#pragma unroll 4
  for (int column = lane_index() * kVectorElements; column < columns; column += kWarpColumns) {
    const Floats left = unpack<T>(*vector_at(dy, row, column));
    const Floats right = unpack<T>(*vector_at(bias, expert, column));
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) sum += left[i] * right[i];
  }
  sum = sum_over_lanes<kWarpSize>(sum);
  if (lane_index() == 0) store_scalar(out, row, sum);
}

// A block sums one cache line's worth of columns over all of an expert's rows. Narrow blocks keep
// the GPU full when experts are few, with no second pass and no atomics.
constexpr int kSumVectors = 8;
constexpr int kSumColumns = kSumVectors * kVectorElements;
constexpr int kSumRows = 64;

template <class T>
__global__ void __launch_bounds__(kSumRows* kSumVectors)
    sum_rows_kernel(Plan plan, Matrix dy, RowScalars scale, Matrix out) {
  __shared__ Floats partial_sums[kSumRows][kSumVectors];
  const int expert = plan.longest_first[blockIdx.y];
  const auto first_column = static_cast<int>(blockIdx.x * kSumColumns);
  const auto thread = static_cast<int>(threadIdx.x);
  const int column = first_column + thread % kSumVectors * kVectorElements;
  const int end_row = column < dy.columns ? plan.first_row(expert + 1) : 0;

  Floats sums{};
#pragma unroll 4
  for (int row = plan.first_row(expert) + thread / kSumVectors; row < end_row; row += kSumRows) {
    const Vector packed = *vector_at(dy, row, column);
    const float factor = load_scale(scale, row);
    const Floats values = unpack<T>(packed);
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) sums[i] += factor * values[i];
  }
  partial_sums[thread / kSumVectors][thread % kSumVectors] = sums;
  __syncthreads();

  if (thread >= kSumColumns || first_column + thread >= dy.columns) return;
  float total = 0.0F;
  for (const auto& partial : partial_sums) {
    total += partial[thread / kVectorElements][thread % kVectorElements];
  }
  *out.at<T>(expert, first_column + thread) = T(total);
}

__global__ void add_parts_kernel(Plan plan, const float* parts, int part_count, int rows,
                                 RowScalars out) {
  const auto row = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (row >= rows) return;
  float sum = 0.0F;
  if (row < plan.live_rows()) {
    for (std::int64_t part = 0; part < part_count; ++part) sum += parts[part * rows + row];
  }
  store_scalar(out, row, sum);
}

}  // namespace

void activate(const Call& call, const ScaledActivation& activation, const Matrix& z,
              const Matrix& h) {
  visit_vector_glu(call.dtype, activation.function, [&](auto glu) {
    launch(activate_kernel<decltype(glu)>, warp_per_row(z.rows), call.queue, call.plan, glu,
           activation.probs, z, h);
  });
}

void sum_rows(const Call& call, const Matrix& dy, const RowScalars& scale, const Matrix& out) {
  const LaunchShape shape{dim3(ceil_div(out.columns, kSumColumns), out.rows),
                          kSumRows * kSumVectors};
  visit_element(call.dtype, [&](auto element) {
    launch(sum_rows_kernel<decltype(element)>, shape, call.queue, call.plan, dy, scale, out);
  });
}

void dot_rows(const Call& call, const Matrix& dy, const Matrix& bias, const RowScalars& out) {
  visit_element(call.dtype, [&](auto element) {
    launch(dot_rows_kernel<decltype(element)>, warp_per_row(dy.rows), call.queue, call.plan, dy,
           bias, out);
  });
}

void add_parts(const Call& call, const float* parts, int part_count, int rows,
               const RowScalars& out) {
  launch(add_parts_kernel, {dim3(ceil_div(rows, kThreads)), kThreads}, call.queue, call.plan, parts,
         part_count, rows, out);
}

}  // namespace moefuse::cuda
