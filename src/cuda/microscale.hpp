// The MXFP8 and NVFP4 steps of layers/backend.hpp that touch values. They are bound by memory, or
// in NVFP4 by the instructions that stand in for a conversion.
#pragma once

#include "cuda/call.hpp"
#include "layers/microscaling_jobs.hpp"

namespace moefuse::cuda {

void measure(const Call& call, const Microscaling& job);

void quantize(const Call& call, const Microscaling& job);

void clear_spare(const Call& call, const MicroscaledTensor& tensor);

void expand(const Call& call, const Expansion& job);

void dequantize(const Call& call, const Expansion& job, bool undo_hadamard);

}  // namespace moefuse::cuda
