// The quantizing steps of layers/backend.hpp. They are bound by memory.
#pragma once

#include "core/blocks.hpp"
#include "core/views.hpp"
#include "cuda/call.hpp"
#include "layers/backend.hpp"

namespace moefuse::cuda {

void quantize(const Call& call, const Matrix& x, const BlockCopies& copies);

void quantize(const Call& call, const Quantization& job);

void dequantize(const Call& call, const Quantization& job);

}  // namespace moefuse::cuda
