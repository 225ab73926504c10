// The unit of a quantizer's work: 128 x 128 values, as a thread block takes on a GPU.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "core/blocks.hpp"
#include "core/views.hpp"
#include "cpu/call.hpp"
#include "cpu/convert.hpp"
#include "numerics/floats.hpp"

namespace moefuse::cpu {

// Up to 128 x 128 values as lines of FP32, completed with zeros.
class Square {
 public:
  void clear() { lines_ = {}; }

  void read(DType dtype, const Matrix& matrix, Range rows, Range columns) {
    clear();
    for (int row = 0; row < rows.size; ++row) {
      if (dtype == DType::kFloat8) {
        widen_scaled(matrix.at<std::uint8_t>(rows.begin + row, columns.begin), columns.size, 1.0F,
                     lines_[row].data());
      } else {
        widen(dtype, matrix, rows.begin + row, columns, lines_[row].data());
      }
    }
  }

  void transpose() {
    for (int i = 0; i < kBlockSize; ++i) {
      for (int j = 0; j < i; ++j) std::swap(lines_[i][j], lines_[j][i]);
    }
  }

  [[nodiscard]] const float* line(int index) const { return lines_[index].data(); }
  [[nodiscard]] float* line(int index) { return lines_[index].data(); }

  // NaNs lose every comparison, and so do not count.
  [[nodiscard]] float amax(Range lines) const {
    float largest = 0.0F;
    for (int index = lines.begin; index < lines.end(); ++index) {
      for (const float value : lines_[index]) largest = std::max(largest, std::abs(value));
    }
    return largest;
  }

 private:
  std::array<std::array<float, kBlockSize>, kBlockSize> lines_;
};

// Where a square lies in a tensor.
struct Patch {
  int expert;
  Matrix group;  // the expert's matrix of a stack, or its rows of the batch
  Range rows;    // within that
  Range columns;
};

inline Matrix matrix_of_stack(const ExpertMatrices& stack, DType dtype, int expert) {
  if (size_of(dtype) == 1) return stack.stored_by<std::uint8_t>(expert);
  return size_of(dtype) == 2 ? stack.stored_by<std::uint16_t>(expert)
                             : stack.stored_by<float>(expert);
}

// Calls body(patch, square) for each patch of a stack, or of a matrix that is `grouped` by the
// call's experts. The square is scratch.
template <class Body>
void for_each_patch(const Call& call, const ExpertMatrices& tensor, DType dtype, bool grouped,
                    Body body) {
  std::vector<Patch> bands;
  const int groups = grouped ? static_cast<int>(call.experts.size()) : tensor.experts;
  for (int expert = 0; expert < groups; ++expert) {
    if (call.is_idle(expert)) continue;
    const Matrix group = grouped
                             ? tensor.stored.row_slice(call.experts[expert].begin,
                                                       call.experts[expert].size, size_of(dtype))
                             : matrix_of_stack(tensor, dtype, expert);
    for (const Range rows : split({0, group.rows}, kBlockSize)) {
      bands.push_back({expert, group, rows, {}});
    }
  }
  const std::vector<Range> column_blocks = split({0, tensor.stored.columns}, kBlockSize);
  const std::unique_ptr<Square[]> squares(new Square[call.threads]);
  call.in_parallel(bands.size() * column_blocks.size(), [&](std::size_t task, int thread) {
    Patch patch = bands[task / column_blocks.size()];
    patch.columns = column_blocks[task % column_blocks.size()];
    body(patch, squares[thread]);
  });
}

}  // namespace moefuse::cpu
