// The steps of layers/backend.hpp that lay scales out as Blackwell's tensor cores read them.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/call.hpp"
#include "layers/microscaling_jobs.hpp"
#include "numerics/broadcast.hpp"

namespace moefuse::cpu {

void swizzle(const Call& call, const MicroscaledTensor& source, ScaleAtom* target,
             std::int64_t bytes);
void pack(const Call& call, const WeightPacking& job);

// These refuse a scale that is no power of two before they write anything.
void broadcast(const Call& call, const std::vector<ScaleBroadcast>& jobs);
void broadcast(const Call& call, const GroupedBroadcast& job, std::int64_t bytes);

}  // namespace moefuse::cpu
