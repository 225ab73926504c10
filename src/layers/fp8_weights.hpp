#pragma once

#include "core/arena.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"

namespace moefuse {

// What the back end needs for the three products of a layer with these weights.
void take_fp8_scratch(Arena& arena, Backend& backend, const Weights& w);

// Weights as an FP8 GEMM reads them: E4M3, and not transposed. Those that are so already are read
// in place. Others are quantized, or turned, into the workspace.
class Fp8Weights {
 public:
  Fp8Weights() = default;
  Fp8Weights(Arena& arena, const Batch& batch, const Weights& source);

  [[nodiscard]] const Weights& prepare(Backend& backend) const;

 private:
  Weights ready_;
  Quantization jobs_[Weights::kMostParts];
};

}  // namespace moefuse
