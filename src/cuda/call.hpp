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
  bool clears_spare_rows;
};

}  // namespace moefuse::cuda
