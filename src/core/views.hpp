// Non-owning views of the caller's tensors, already validated. Strides count elements.
// A view with null data is absent or empty; either way there is nothing to read or write.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portability.hpp"

namespace moefuse {

enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64, kInt32, kInt64 };

constexpr std::size_t size_of(DType dtype) {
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

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] MOEFUSE_HOST_DEVICE T* at(int row, int column = 0) const {
    return static_cast<T*>(data) + row * stride + column;
  }
};

// One matrix per expert. `stored` is the first expert's as it lies in memory; with `transposed`
// set, the logical matrix is its transpose.
struct ExpertMatrices {
  Matrix stored;
  int experts = 0;
  std::int64_t expert_stride = 0;
  bool transposed = false;

  explicit operator bool() const { return static_cast<bool>(stored); }
  [[nodiscard]] int rows() const { return transposed ? stored.columns : stored.rows; }
  [[nodiscard]] int columns() const { return transposed ? stored.rows : stored.columns; }
  [[nodiscard]] ExpertMatrices transpose() const {
    return {stored, experts, expert_stride, !transposed};
  }

  template <class T>
  [[nodiscard]] MOEFUSE_HOST_DEVICE Matrix stored_by(int expert) const {
    return {static_cast<T*>(stored.data) + expert * expert_stride, stored.rows, stored.columns,
            stored.stride};
  }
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

constexpr int kCpuDevice = -1;

// What every step of one call shares. Rows past the sum of the counts are "spare".
struct Batch {
  int device = kCpuDevice;
  DType dtype = DType::kFloat32;
  int rows = 0;
  Counts counts;
};

}  // namespace moefuse
