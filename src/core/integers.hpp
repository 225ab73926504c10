#pragma once

#include "core/portability.hpp"

namespace moefuse {

template <class Int>
MOEFUSE_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
MOEFUSE_HOST_DEVICE constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min and std::max are host functions, and take references, which device code cannot form to
// a constexpr variable.
MOEFUSE_HOST_DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
MOEFUSE_HOST_DEVICE constexpr int larger(int a, int b) { return a > b ? a : b; }

}  // namespace moefuse
