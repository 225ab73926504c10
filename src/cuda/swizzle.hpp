// The steps that lay scales out as Blackwell's tensor cores read them.
#pragma once

#include <cstdint>
#include <vector>

#include "core/blocks.hpp"
#include "cuda/call.hpp"
#include "layers/microscaling_jobs.hpp"
#include "numerics/broadcast.hpp"

namespace moefuse::cuda {

void swizzle(const Call& call, const MicroscaledTensor& source, ScaleAtom* target,
             std::int64_t bytes);

// The source's tables of addresses are on the host.
void pack(const Call& call, const WeightPacking& job);

void broadcast(const Call& call, const std::vector<ScaleBroadcast>& jobs);

void broadcast(const Call& call, const GroupedBroadcast& job, std::int64_t bytes);

// An atom for each block, [row blocks, width], whatever its scales are.
void broadcast(const Call& call, const Blocks& blocks, ScaleAtom* target);

}  // namespace moefuse::cuda
