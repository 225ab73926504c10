// The quantizing steps of layers/backend.hpp.
#pragma once

#include "core/blocks.hpp"
#include "core/views.hpp"
#include "cpu/call.hpp"
#include "layers/backend.hpp"

namespace moefuse::cpu {

void quantize(const Call& call, const Matrix& x, const BlockCopies& copies);
void quantize(const Call& call, const Quantization& job);
void dequantize(const Call& call, const Quantization& job);

}  // namespace moefuse::cpu
