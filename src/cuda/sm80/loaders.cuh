// From global memory to a stage's boxes. Each warp keeps to one box of each operand, and each call
// of load() brings in its share of the next step. Whatever lies past an edge, an expert's last row
// included, arrives as zeros and is never read.
#pragma once

#include <cstdint>

#include "core/views.hpp"
#include "cuda/microcodes.cuh"
#include "cuda/sm80/box.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm80 {

constexpr int kLeftBoxes = kTileLines / kBoxSize;
constexpr int kRightBoxes = kTileBoxes;
constexpr int kWarps = kLeftBoxes * kRightBoxes;

// This thread's vectors of a box, one in each pass, down a column.
template <Side kSide, Contiguous kContiguous>
struct Share {
  using Layout = BoxLayout<kContiguous>;
  static constexpr bool kRowsAreOutputs = Layout::kRowsAreOutputs;
  static constexpr bool kIsLeft = kSide == Side::kLeft;
  static constexpr int kBoxes = kIsLeft ? kLeftBoxes : kRightBoxes;
  static constexpr int kThreads = kWarps / kBoxes * kWarpSize;
  static constexpr int kPasses = kBoxVectors / kThreads;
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
      source_ += kStepDepth / kVectorElements;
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
