// Non-owning views of the caller's tensors, already validated. Strides count elements.
// A view with null data is absent or empty; either way there is nothing to read or write.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portability.hpp"

namespace moefuse {

enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64, kInt32, kInt64, kFloat8, kUInt8 };

MOEFUSE_HOST_DEVICE constexpr std::size_t size_of(DType dtype) {
  if (dtype == DType::kFloat8 || dtype == DType::kUInt8) return 1;
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

// Widths and strides are whole multiples of this many elements: 16 bytes of a 16-bit type.
constexpr int kVectorElements = 8;
constexpr int kVectorBytes = 16;

// The limits keep every row, column and tile index within an int. Offsets are 64-bit.
constexpr int kMaxExperts = 4096;
constexpr int kMaxRows = 1 << 30;
constexpr int kMaxWidth = 1 << 20;

// [rows, columns] in the compute type, each row contiguous.
struct Matrix {
  void* data = nullptr;
  int rows = 0;
  int columns = 0;
  std::int64_t stride = 0;
  // Only for a GEMM's operands under NVFP4: each expert's largest magnitude, from which follows the
  // tensor scale that the product is still to get.
  const float* amax = nullptr;
  // Only for x and dy of a routed layer, which are *gathered*: row r is row tokens[r] of the data.
  const int* tokens = nullptr;

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // In the data, whether or not it is gathered.
  template <class T>
  [[nodiscard]] MOEFUSE_HOST_DEVICE T* at(int row, int column = 0) const {
    return static_cast<T*>(data) + row * stride + column;
  }

  // For a live row.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int row_in_data(int row) const {
    return tokens != nullptr ? tokens[row] : row;
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE Matrix row_slice(int first, int count,
                                                     std::size_t element_bytes) const {
    if (tokens != nullptr) return {data, count, columns, stride, amax, tokens + first};
    return {static_cast<std::byte*>(data) + first * stride * element_bytes, count, columns, stride,
            amax};
  }

  [[nodiscard]] Matrix column_slice(int first, int count, DType dtype) const {
    return {*this ? static_cast<std::byte*>(data) + first * size_of(dtype) : nullptr,
            rows,
            count,
            stride,
            amax,
            tokens};
  }
};

// One matrix per expert, all with the shape and stride of `stored`. With `transposed` set, the
// logical matrix is the transpose of what lies in memory.
struct ExpertMatrices {
  Matrix stored;  // the one at the lowest address
  int experts = 0;
  std::int64_t expert_stride = 0;
  bool transposed = false;
  // If not null, each expert's address, in place of the stride. Layers pass the caller's array on
  // the host; the GPU back end points this at its own copy.
  void* const* table = nullptr;

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(stored); }
  [[nodiscard]] int rows() const { return transposed ? stored.columns : stored.rows; }
  [[nodiscard]] int columns() const { return transposed ? stored.rows : stored.columns; }
  [[nodiscard]] ExpertMatrices transpose() const {
    return {stored, experts, expert_stride, !transposed, table};
  }

  template <class T>
  [[nodiscard]] MOEFUSE_HOST_DEVICE Matrix stored_by(int expert) const {
    void* data =
        table != nullptr ? table[expert] : static_cast<T*>(stored.data) + expert * expert_stride;
    return {data, stored.rows, stored.columns, stored.stride};
  }
};

// The scales of E4M3 weights: one for each 128 x 128 values of an expert's logical matrix.
struct WeightScales {
  const float* data = nullptr;
  std::int64_t expert_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  bool are_powers_of_two = false;  // for certain, as they were made so in this call

  explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] WeightScales transpose() const {
    return {data, expert_stride, column_stride, row_stride, are_powers_of_two};
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE const float* row(int expert, int row_block) const {
    return data + expert * expert_stride + row_block * row_stride;
  }
};

// The swizzled scales of weights in the format of a microscaling recipe. The weights' columns count
// values, and their strides bytes.
struct WeightMicroscales {
  ExpertMatrices bytes;
  bool across = false;  // blocks run down the columns of what lies in memory

  explicit operator bool() const { return static_cast<bool>(bytes); }
};

// A layer's weights. Where gate and up are tensors of their own there are two parts of one shape
// and layout, the second below the first, or in the transpose beside it.
struct Weights {
  static constexpr int kMostParts = 2;

  ExpertMatrices parts[kMostParts];
  bool side_by_side = false;
  // One of these is present if the parts are quantized, and not of the compute type.
  WeightScales scales[kMostParts] = {};
  WeightMicroscales microscales[kMostParts] = {};

  [[nodiscard]] int part_count() const { return parts[1] ? 2 : 1; }
  [[nodiscard]] int rows() const { return parts[0].rows() * (side_by_side ? 1 : part_count()); }
  [[nodiscard]] int columns() const {
    return parts[0].columns() * (side_by_side ? part_count() : 1);
  }
  [[nodiscard]] Weights transpose() const {
    return {{parts[0].transpose(), parts[1].transpose()},
            !side_by_side,
            {scales[0].transpose(), scales[1].transpose()},
            {microscales[0], microscales[1]}};
  }
};

// Where the gradient of one part of the weights goes.
struct WeightGradient {
  ExpertMatrices matrices;
  DType dtype = DType::kFloat32;  // float32 or a 16-bit type, whatever the compute type is
  bool accumulate = false;

  explicit operator bool() const { return static_cast<bool>(matrices); }
};

// One value per row, of any floating type: probs, bias_scale, or the gradient of either.
struct RowScalars {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t stride = 0;

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

// Row r of expert e gains scale[r] * values[e].
struct Bias {
  Matrix values;  // [experts, columns]
  RowScalars scale;
};

// Expert e owns the next counts[e] rows.
struct Counts {
  const void* data = nullptr;
  DType dtype = DType::kInt32;
  std::int64_t stride = 0;
  int experts = 0;
  bool on_host = true;

  MOEFUSE_HOST_DEVICE std::int64_t operator[](int expert) const {
    return dtype == DType::kInt32 ? static_cast<const std::int32_t*>(data)[expert * stride]
                                  : static_cast<const std::int64_t*>(data)[expert * stride];
  }
};

// How the operands of a layer's GEMMs are quantized.
struct Recipe {
  enum Kind { kNone, kFp8Blocks, kMxfp8, kNvfp4 };

  Kind kind = kNone;
  bool power_of_two = true;  // FP8 blocks
  bool hadamard = false;     // NVFP4
  bool stochastic = false;   //
  const std::uint64_t* random_key = nullptr;

  explicit operator bool() const { return kind != kNone; }
  [[nodiscard]] bool is_microscaling() const { return kind == kMxfp8 || kind == kNvfp4; }
};

constexpr int kCpuDevice = -1;

// What every step of one call shares. Rows past the sum of the counts are "spare". An activation on
// its own has no experts, and then all rows are live.
struct Batch {
  int device = kCpuDevice;
  DType dtype = DType::kFloat32;
  int rows = 0;
  Counts counts;
  Recipe recipe;
  int stacked = 0;  // without experts: how many matrices the call may be given as a table
  // The rows are a routed layer's live slots. Their counts come from sorting all its `slots`, and
  // as no caller sees a spare row, no matrix has those cleared.
  bool is_routed = false;
  int slots = 0;
  int tokens = 0;  // the rows in the data of a gathered matrix
};

}  // namespace moefuse
