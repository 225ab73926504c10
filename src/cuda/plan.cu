// The assertions here check the caller's input, and belong in every build.
#undef NDEBUG

#include "cuda/plan.hpp"

#include <cassert>
#include <cstdint>
#include <cstdio>

#include "core/integers.hpp"
#include "cuda/early_launch.cuh"
#include "cuda/plan_entry.cuh"
#include "cuda/vector.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kPlanWarps = 8;

// Counts from the host travel as a kernel argument, which needs no pinned memory and no
// synchronisation, and which a CUDA graph captures by value.
struct CopiedCounts {
  int values[kMaxExperts];

  __device__ std::int64_t operator[](int expert) const { return values[expert]; }
};

template <class Source>
__device__ void check_counts(const Source& counts, int experts, int rows) {
  std::int64_t total = 0;
  for (int expert = lane_index(); expert < experts; expert += kWarpSize) {
    const long long count = counts[expert];
    if (count < 0 || count > rows) {
      printf("moefuse: counts[%d]: expected 0 to %d (the rows of x), got %lld\n", expert, rows,
             count);
    }
    assert(0 <= count && count <= rows);
    total += count;
  }
  const long long sum = sum_over_lanes<kWarpSize>(total);
  if (lane_index() != 0) return;
  if (sum > rows) {
    printf("moefuse: counts: expected a sum of at most %d (the rows of x), got %lld\n", rows, sum);
  }
  assert(sum <= rows);
}

// One warp for each entry of plan.starts.
template <class Source>
__global__ void plan_kernel(const __grid_constant__ Source counts, int rows, Plan plan,
                            int* work_counters) {
  take_turn();
  const auto expert = static_cast<int>(blockIdx.x * kPlanWarps + threadIdx.x / kWarpSize);
  if (expert > plan.experts) return;
  if (expert == plan.experts) check_counts(counts, plan.experts, rows);
  make_plan_entry(counts, expert, plan, work_counters);
}

}  // namespace

void make_plan(const Call& call, const Counts& counts, int* work_counters) {
  const Plan& plan = call.plan;
  const LaunchShape shape{dim3(ceil_div(plan.experts + 1, kPlanWarps)), kPlanWarps * kWarpSize};
  if (counts.on_host) {
    CopiedCounts copy{};
    for (int expert = 0; expert < plan.experts; ++expert) {
      copy.values[expert] = static_cast<int>(counts[expert]);
    }
    launch_early<plan_kernel<CopiedCounts>>(shape, call.queue, copy, call.rows, plan,
                                            work_counters);
  } else {
    launch_early<plan_kernel<Counts>>(shape, call.queue, counts, call.rows, plan, work_counters);
  }
}

}  // namespace moefuse::cuda
