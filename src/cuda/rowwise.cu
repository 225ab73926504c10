#include "cuda/rowwise.hpp"

#include <cstdint>

#include "core/integers.hpp"
#include "cuda/dispatch.cuh"
#include "cuda/vector.cuh"
#include "cuda/vector_activation.cuh"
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

template <class Activation>
__device__ __forceinline__ Vector* pair_at(const Activation& activation, const Matrix& z, int row,
                                           int column) {
  return vector_at(z, row, activation.vector_layout().gate_column(column));
}

template <class Activation>
__device__ __forceinline__ VectorPair load_z(const Activation& activation, const Matrix& z, int row,
                                             int column) {
  const Vector* first = pair_at(activation, z, row, column);
  return activation.load_pair([first](int ahead) { return first[ahead]; });
}

template <class Activation>
__global__ void activate_kernel(Plan plan, Activation activation, RowScalars probs, Matrix z,
                                Matrix h) {
  const int row = row_of_warp();
  if (row >= (plan.experts > 0 ? plan.live_rows() : z.rows)) return;
  const float scale = load_scale(probs, row);
  for (int column = lane_index() * kVectorElements; column < h.columns; column += kWarpColumns) {
    *vector_at(h, row, column) = activation.forward(load_z(activation, z, row, column), scale);
  }
}

template <class Activation>
__global__ void activate_backward_kernel(Activation activation, RowScalars probs, Matrix z,
                                         Matrix dh, Matrix dz, RowScalars dprobs) {
  const int row = row_of_warp();
  if (row >= z.rows) return;
  const float scale = load_scale(probs, row);
  float dprob = 0.0F;
  for (int column = lane_index() * kVectorElements; column < dh.columns; column += kWarpColumns) {
    const auto result =
        activation.backward(load_z(activation, z, row, column), scale, *vector_at(dh, row, column));
    dprob += result.dscale;
    if (!dz) continue;
    Vector* first = pair_at(activation, dz, row, column);
    activation.store_pair(result.dz, [first](Vector v, int ahead) { first[ahead] = v; });
  }
  dprob = sum_over_lanes<kWarpSize>(dprob);
  if (dprobs && lane_index() == 0) store_scalar(dprobs, row, dprob);
}

__global__ void clear_spare_rows_kernel(Plan plan, Matrix matrix) {
  clear_rows(matrix, plan.live_rows(), row_of_warp(), static_cast<int>(gridDim.x) * kWarps);
}

template <class T>
__global__ void dot_rows_kernel(Plan plan, Matrix dy, Matrix bias, RowScalars out) {
  const int row = row_of_warp();
  if (row >= dy.rows) return;
  const int expert =
      plan.find_expert([row](const ExpertStart& start) { return start.rows <= row; });
  const int columns = expert < plan.experts ? dy.columns : 0;
  const int source = columns > 0 ? dy.row_in_data(row) : 0;
  float sum = 0.0F;
#pragma unroll 4
  for (int column = lane_index() * kVectorElements; column < columns; column += kWarpColumns) {
    const Floats left = unpack<T>(*vector_at(dy, source, column));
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
    const Vector packed = *vector_at(dy, dy.row_in_data(row), column);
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
  visit_activation(call.dtype, activation, [&](auto function) {
    launch(activate_kernel<decltype(function)>, warp_per_row(z.rows), call.queue, call.plan,
           function, activation.probs, z, h);
  });
}

void activate_backward(const Call& call, const ScaledActivation& activation, const Matrix& z,
                       const Matrix& dh, const Matrix& dz, const RowScalars& dprobs) {
  visit_activation(call.dtype, activation, [&](auto function) {
    launch(activate_backward_kernel<decltype(function)>, warp_per_row(z.rows), call.queue, function,
           activation.probs, z, dh, dz, dprobs);
  });
}

void clear_spare_rows(const Call& call, const Matrix& matrix) {
  constexpr int kMostWarps = 4096;  // fills a GPU, and costs little when no row is spare
  launch(clear_spare_rows_kernel, warp_per_row(smaller(matrix.rows, kMostWarps)), call.queue,
         call.plan, matrix);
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
