// TMA descriptors of 16-bit tensors, for boxes of 64 x 64 under the 128-byte swizzle.
#pragma once

#include <cuda.h>

#include "core/views.hpp"

namespace moefuse::cuda::sm90 {

// Coordinates {column, offset, base} reach row base + offset, for offsets from 0 to 127.
CUtensorMap map_batch(const Matrix& rows);

// Coordinates {column, row, vector, region} reach into any matrix that is shaped like `stored` and
// lies at or above `base`. See weight_locator.hpp.
CUtensorMap map_experts(void* base, const Matrix& stored);

}  // namespace moefuse::cuda::sm90
