#pragma once

#include "cuda/schedule.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda {

// A plan that a whole warp searches at once, as each step of a search waits for a load.
struct WarpPlan : Plan {
  template <class Predicate>
  [[nodiscard]] __device__ __forceinline__ int find_expert(Predicate reached) const {
    int expert = 0;
    int step = 1;
    while (step * kWarpSize < experts) step *= kWarpSize;
    for (; step > 0; step /= kWarpSize) {
      const int probe = expert + (lane_index() + 1) * step;
      const bool is_reached = probe <= experts && reached(starts[probe]);
      expert += __popc(__ballot_sync(kAllLanes, static_cast<int>(is_reached))) * step;
    }
    return expert;
  }
};

}  // namespace moefuse::cuda
