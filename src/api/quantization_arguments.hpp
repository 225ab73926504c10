// The arguments of moefuse_quantize and moefuse_dequantize, checked and turned into views.
#pragma once

#include <cstddef>

#include "core/views.hpp"
#include "layers/backend.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {

struct QuantizationArguments {
  explicit QuantizationArguments(const moefuse_quantization& source);

  Batch batch;
  Quantization job;  // its tensor is absent if it is empty
  std::size_t scale_bytes;
};

}  // namespace moefuse::api
