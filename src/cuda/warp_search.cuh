#pragma once

#include "cuda/schedule.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda {

// Plan::find_expert() by a whole warp, as each step of a search waits for a load.
struct WarpSearch {
  template <class Predicate>
  __device__ __forceinline__ int operator()(const Plan& plan, Predicate reached) const {
    int expert = 0;
    int step = 1;
    while (step * kWarpSize < plan.experts) step *= kWarpSize;
    for (; step > 0; step /= kWarpSize) {
      const int probe = expert + (lane_index() + 1) * step;
      const bool is_reached = probe <= plan.experts && reached(plan.starts[probe]);
      expert += __popc(__ballot_sync(kAllLanes, static_cast<int>(is_reached))) * step;
    }
    return expert;
  }
};

}  // namespace moefuse::cuda
