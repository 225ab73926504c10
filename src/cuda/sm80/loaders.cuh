// From global memory to a stage's boxes. Each warp keeps to one box of each operand, and each call
// of load() brings in its share of the next step. Whatever lies past an edge, an expert's last row
// included, arrives as zeros and is never read.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/microcodes.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm80/box.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm80 {

// This thread's vectors of a box, one in each pass, down a column. A narrow shape's left operand is
// the first lines of one box.
template <class Shape, Side kSide, Contiguous kContiguous>
struct Share {
  using Layout = BoxLayout<kContiguous>;
  static constexpr bool kRowsAreOutputs = Layout::kRowsAreOutputs;
  static constexpr bool kIsLeft = kSide == Side::kLeft;
  static constexpr int kOutputs = kIsLeft ? Shape::kLines : Shape::kBoxes * kBoxSize;
  static constexpr int kThreads = Shape::kWarps * kWarpSize / ceil_div(kOutputs, kBoxSize);
  static constexpr int kPasses = kOutputs * kOutputVectors / (Shape::kWarps * kWarpSize);
  static constexpr int kPassRows = kThreads / Layout::kRowVectors;

  static __device__ int box() { return static_cast<int>(threadIdx.x / kThreads); }
  static __device__ int row() {
    return static_cast<int>(threadIdx.x % kThreads / Layout::kRowVectors);
  }
  static __device__ int vector() { return static_cast<int>(threadIdx.x % Layout::kRowVectors); }
  static __device__ int column() { return vector() * kVectorElements; }

  static __device__ int index(int pass) {
    return box() * kBoxVectors + Layout::index(row() + pass * kPassRows, vector());
  }
};

// `piece` begins with the box's first output at depth 0, and ends where the operand does.
template <class Own>
class CopyingLoader {
 public:
  static constexpr bool kExpands = false;

  __device__ explicit CopyingLoader(const Matrix& piece)
      : source_(vector_at(piece, Own::row(), Own::column())),
        stride_(piece.stride / kVectorElements),
        rows_(piece.rows - Own::row()),
        columns_(piece.columns - Own::column()) {}

  __device__ __forceinline__ void load(Vector* boxes) {
    const int rows = columns_ > 0 ? rows_ : 0;
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      const int below = pass * Own::kPassRows;
      start_copy_or_clear(boxes + Own::index(pass), source_ + below * stride_, below < rows);
    }
    if constexpr (Own::kRowsAreOutputs) {
      source_ += kOutputVectors;
      columns_ -= kStepDepth;
    } else {
      source_ += kStepDepth * stride_;
      rows_ -= kStepDepth;
    }
  }

 private:
  const Vector* source_;
  std::int64_t stride_;
  int rows_;
  int columns_;
};

// The same for a piece of the batch whose rows are the outputs. It may be gathered.
template <class Own>
class LineLoader {
 public:
  __device__ explicit LineLoader(const Matrix& piece)
      : rows_(piece.rows - Own::row()), columns_(piece.columns - Own::column()) {
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      const int row = Own::row() + pass * Own::kPassRows;
      sources_[pass] =
          vector_at(piece, row < piece.rows ? piece.row_in_data(row) : 0, Own::column());
    }
  }

  __device__ __forceinline__ void load(Vector* boxes) {
    const int rows = columns_ > 0 ? rows_ : 0;
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      start_copy_or_clear(boxes + Own::index(pass), sources_[pass], pass * Own::kPassRows < rows);
      sources_[pass] += kOutputVectors;
    }
    columns_ -= kStepDepth;
  }

 private:
  const Vector* sources_[Own::kPasses];
  int rows_;
  int columns_;
};

// For gathered rows that are summed over. Each lane reads one row's token, a step ahead.
template <class Own>
class GatheringLoader {
 public:
  static constexpr bool kExpands = false;

  __device__ GatheringLoader(const Matrix& rows, const Tile& tile, int output)
      : rows_(rows), tile_(tile), column_(output + Own::column()) {
    read_token();
  }

  __device__ __forceinline__ void load(Vector* boxes) {
    const auto* first = rows_.at<std::uint16_t>(0, column_);
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      const int token = from_lane(token_, Own::row() + pass * Own::kPassRows);
      start_copy_or_clear(boxes + Own::index(pass), rows_below<std::uint16_t>(first, token, rows_),
                          token >= 0 && column_ < rows_.columns);
    }
    depth_ += kStepDepth;
    read_token();
  }

 private:
  static_assert(kStepDepth == kWarpSize);

  __device__ __forceinline__ void read_token() {
    token_ = depth_ < tile_.depth ? __ldg(rows_.tokens + tile_.depth_begin + depth_) : -1;
  }

  const Matrix& rows_;
  const Tile& tile_;
  int column_;
  int depth_ = lane_index();
  int token_;
};

// Eight quantized values of a row, and their block's scale.
template <class Format>
struct ScaledCodes {
  Codes<Format> codes;
  std::uint32_t scale;  // narrowing it here would wait for its load

  // Or zeros. Without a branch, so that expanding and MMAs can be scheduled among each other.
  static __device__ __forceinline__ ScaledCodes load_if(bool condition, const void* codes,
                                                        const void* scale) {
    return {load_read_only_if<Codes<Format>>(condition, codes),
            load_read_only_if<std::uint32_t, 1>(condition, scale)};
  }
};

// Codes wait in registers for a step, and are expanded on their way to shared memory. That is once
// for the thread block, where fragments would be expanded by every warp that uses them.
//
// read(row, column) gives the ScaledCodes at a place in the box's piece of the operand, or zeros.
template <class Own, class T, class Read>
class ExpandingLoader {
 public:
  static constexpr bool kExpands = true;

  __device__ explicit ExpandingLoader(const Read& read) : read_(read) { fetch(); }

  __device__ __forceinline__ void load(Vector* boxes) {
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      boxes[Own::index(pass)] = held_[pass].codes.template expand<T>(held_[pass].scale);
    }
    depth_ += kStepDepth;
    fetch();
  }

 private:
  __device__ __forceinline__ void fetch() {
    // Registers cannot hold the addresses of both sides' passes. Hiding this row has the compiler
    // work out the left one's, which are fewer, in each step.
    int first_row = Own::row();
    if constexpr (Own::kIsLeft) asm volatile("" : "+r"(first_row));
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      const int row = first_row + pass * Own::kPassRows;
      held_[pass] = Own::kRowsAreOutputs ? read_(row, Own::column() + depth_)
                                         : read_(row + depth_, Own::column());
    }
  }

  Read read_;
  int depth_ = 0;
  decltype(read_(0, 0)) held_[Own::kPasses];
};

template <class Own, class T, class Read>
__device__ __forceinline__ ExpandingLoader<Own, T, Read> expanding(const Read& read) {
  return ExpandingLoader<Own, T, Read>(read);
}

}  // namespace moefuse::cuda::sm80
