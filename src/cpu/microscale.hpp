// The MXFP8 and NVFP4 steps of layers/backend.hpp that touch values.
#pragma once

#include "cpu/call.hpp"
#include "layers/microscaling_jobs.hpp"

namespace moefuse::cpu {

void measure(const Call& call, const Microscaling& job);
void quantize(const Call& call, const Microscaling& job);
void expand(const Call& call, const Expansion& job);
void dequantize(const Call& call, const Expansion& job, bool undo_hadamard);

}  // namespace moefuse::cpu
