#pragma once

#include "cuda/plan.hpp"
#include "cuda/schedule.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda {

// A whole warp makes entry `expert` of plan.starts, and for the last one zeroes the work counters.
// Ranking an expert takes a look at all the others, and the prefix sums come with that look.
template <class Source>
__device__ void make_plan_entry(const Source& counts, int expert, const Plan& plan,
                                int* work_counters) {
  const bool is_end = expert == plan.experts;
  if (is_end && lane_index() < kWorkCounters) work_counters[lane_index()] = 0;

  const int own_count = is_end ? 0 : static_cast<int>(counts[expert]);
  ExpertStart start{};
  int rank = 0;
  for (int other = lane_index(); other < plan.experts; other += kWarpSize) {
    const auto count = static_cast<int>(counts[other]);
    if (count > own_count || (count == own_count && other < expert)) ++rank;
    if (other < expert) start = start + ExpertStart::after(count);
  }

  const auto sum = [](int value) { return static_cast<int>(__reduce_add_sync(kAllLanes, value)); };
  start = {{sum(start.rows), sum(start.padded_rows), sum(start.blocks), sum(start.padded_blocks),
            sum(start.runs), sum(start.half_blocks)},
           {sum(start.tiles.pairs), sum(start.tiles.singles)},
           sum(start.narrow_tiles)};
  rank = sum(rank);
  if (lane_index() != 0) return;
  plan.starts[expert] = start;
  if (!is_end) plan.longest_first[rank] = expert;
}

}  // namespace moefuse::cuda
