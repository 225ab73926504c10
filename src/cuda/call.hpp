#pragma once

#include "core/views.hpp"
#include "cuda/runtime.hpp"
#include "cuda/schedule.hpp"

namespace moefuse::cuda {

// What every kernel of one call shares.
struct Call {
  Queue queue;
  DType dtype;
  int rows;
  bool power_of_two;  // FP8 scales
  Plan plan;
  bool is_routed;
  int tokens;

  // The matrix if its spare rows must become zero, or else none: nothing reads a routed layer's.
  [[nodiscard]] Matrix to_clear(const Matrix& matrix) const {
    return is_routed ? Matrix{} : matrix;
  }
};

}  // namespace moefuse::cuda
