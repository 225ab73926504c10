#pragma once

#include "core/views.hpp"
#include "cuda/call.hpp"

namespace moefuse::cuda {

// One counter for each GEMM of a call. The most are in the backward pass of an MLP with gate and up
// apart.
constexpr int kWorkCounters = 5;

// Fills the call's plan from the counts and zeroes the work counters, in one launch. Counts on the
// GPU are checked there: bad ones end in a device assertion before any other kernel reads the plan.
void make_plan(const Call& call, const Counts& counts, int* work_counters);

}  // namespace moefuse::cuda
