#pragma once

#include <cstdint>
#include <type_traits>

#include "core/views.hpp"
#include "numerics/floats.hpp"

namespace moefuse {

// Calls `visit` with a typed pointer to the row's value.
template <class Visitor>
MOEFUSE_HOST_DEVICE auto visit_scalar(const RowScalars& scalars, int row, Visitor visit) {
  const std::int64_t offset = row * scalars.stride;
  if (scalars.dtype == DType::kFloat32) return visit(static_cast<float*>(scalars.data) + offset);
  if (scalars.dtype == DType::kFloat64) return visit(static_cast<double*>(scalars.data) + offset);
  if (scalars.dtype == DType::kFloat16) return visit(static_cast<Float16*>(scalars.data) + offset);
  return visit(static_cast<BFloat16*>(scalars.data) + offset);
}

// An absent scale is 1.
MOEFUSE_HOST_DEVICE float load_scale(const RowScalars& scales, int row) {
  if (!scales) return 1.0F;
  return visit_scalar(scales, row, [](const auto* value) { return static_cast<float>(*value); });
}

MOEFUSE_HOST_DEVICE void store_scalar(const RowScalars& scalars, int row, float value) {
  visit_scalar(scalars, row, [value](auto* target) {
    *target = static_cast<std::remove_pointer_t<decltype(target)>>(value);
  });
}

}  // namespace moefuse
