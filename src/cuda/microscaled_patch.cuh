// A patch of a tensor that has a stored and an expanded form, and its ways out of shared memory.
#pragma once

#include <cstdint>

#include "core/views.hpp"
#include "cuda/block_lines.cuh"
#include "cuda/microscaled_lines.cuh"
#include "cuda/patch.cuh"
#include "cuda/schedule.hpp"
#include "cuda/strip.cuh"
#include "cuda/vector.cuh"
#include "layers/microscaling_jobs.hpp"

namespace moefuse::cuda {

struct MicroscaledPatch : Patch<1> {
  using Walk = StripWalk<kStripVectors>;

  bool grouped;
  RowTotals earlier;  // if grouped
  bool is_spare;      // or of an idle expert's weight

  // With `spare_group`, the spare rows have patches too.
  static dim3 grid(const Plan& plan, const ExpertMatrices& tensor, bool grouped,
                   bool spare_group = false) {
    if (!grouped) return all_in_stack(tensor);
    return most_in_batch(tensor.stored, plan.experts + (spare_group ? 1 : 0));
  }

  template <class T>
  static __device__ MicroscaledPatch of(const Plan& plan, const ExpertMatrices& tensor,
                                        bool grouped, uint3 block = blockIdx) {
    if (!grouped) {
      return {of_stack<T>(tensor, block), false, {}, plan.is_idle(static_cast<int>(block.y))};
    }
    const Patch patch = of_batch<T>(plan, tensor.stored, block);
    return {patch, true, plan.starts[patch.expert], patch.expert == plan.experts};
  }

  // What the caller knows already of the tensor saves the kernel its arithmetic.
  template <class Format, bool kColumnwise>
  [[nodiscard]] __device__ MicroscaledMatrix in(MicroscaledTensor stored, bool swizzled) const {
    stored.format = Format::kFormat;
    stored.columnwise = kColumnwise;
    stored.across = kColumnwise && Format::kFormat == Microformat::kMxfp8;
    stored.swizzled = swizzled;
    return in(stored);
  }
  [[nodiscard]] __device__ MicroscaledMatrix in(const MicroscaledTensor& stored) const {
    return grouped ? stored.group_after(earlier, group.rows) : stored.matrix_of_stack(expert);
  }

  template <class T>
  [[nodiscard]] __device__ Matrix in(const ExpertMatrices& expanded, bool columnwise) const {
    if (!grouped) return expanded.stored_by<T>(expert);
    return {expanded.stored.at<T>(first_expanded_row(earlier, columnwise)),
            columnwise ? round_up(group.rows, kRunValues) : group.rows, group.columns,
            expanded.stored.stride};
  }

  [[nodiscard]] __device__ LinesPlace lines_of_warp(bool columnwise) const {
    const int above = warp_index() * kStripLines;
    if (columnwise) return {first_column() + above, first_row};
    return {first_row + above, first_column()};
  }

  [[nodiscard]] __device__ int first_row_of_warp() const {
    return first_row + warp_index() * kStripLines;
  }
  [[nodiscard]] __device__ int column_of_lane() const {
    return first_column() + Walk::vector() * kVectorElements;
  }

  // Stores vector_of(pass) down this lane's column of its warp's strip of a 16-bit matrix.
  template <class VectorOf>
  __device__ __forceinline__ void store_strip(const Matrix& matrix, VectorOf vector_of) const {
    const int row = first_row_of_warp() + Walk::line(0);
    const int rows = column_of_lane() < matrix.columns ? matrix.rows - row : 0;
    Vector* first = vector_at(matrix, row, column_of_lane());
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      const int below = pass * Walk::kLinesPerPass;
      store_once_if(below < rows, rows_below<std::uint16_t>(first, below, matrix), vector_of(pass));
    }
  }

  // Calls body(pass, row, column) for each vector of that column, in a matrix that has `rows`.
  template <class Body>
  __device__ __forceinline__ void for_each_vector(int rows, Body body) const {
    if (column_of_lane() >= group.columns) return;
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      const int row = first_row_of_warp() + Walk::line(pass);
      if (row < rows) body(pass, row, column_of_lane());
    }
  }

  // Turns the lines' 16-bit values, run_of(i, chunk), into rows. Returns this warp's strip of them.
  template <bool kColumnwise, class RunOf>
  static __device__ __forceinline__ const StripBuffer& as_rows(StripBuffer* strips, RunOf run_of) {
    if constexpr (kColumnwise) {
      __syncthreads();
      LinesShape::write_columns(strips, warp_index(), run_of);
      __syncthreads();
    } else {
      LinesShape::write_rows(strips[warp_index()], run_of);
      __syncwarp();
    }
    return strips[warp_index()];
  }

  template <class T, bool kColumnwise, class RunOf>
  __device__ __forceinline__ void store_expanded(StripBuffer* strips,
                                                 const ExpertMatrices& expanded,
                                                 RunOf run_of) const {
    const StripBuffer& rows = as_rows<kColumnwise>(strips, run_of);
    store_strip(in<T>(expanded, kColumnwise),
                [&](int pass) { return Walk::read(rows, pass, Walk::vector()); });
  }
};

}  // namespace moefuse::cuda
