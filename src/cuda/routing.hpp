// The steps of layers/backend.hpp between tokens and rows. They suit any GPU.
#pragma once

#include "core/arena.hpp"
#include "core/views.hpp"
#include "cuda/call.hpp"
#include "layers/exchange.hpp"
#include "layers/routing.hpp"

namespace moefuse::cuda {

// A stable counting sort, whose keys are the batch's experts. Each thread block takes a chunk of
// consecutive slots.
struct SlotSort {
  int experts = 0;
  int chunks = 0;
  int* chunk_counts = nullptr;  // [chunks, experts]

  static SlotSort take(Arena& arena, const Batch& batch);
};

// It also does what make_plan() does. A bad id ends in a device assertion before anything is
// written by it.
void sort_and_plan(const Call& call, const SlotSort& sort, const Routing& routing,
                   int* work_counters);

void combine(const Call& call, const Routing& routing, const Matrix& rows, const Matrix& y);

void spread(const Call& call, const Routing& routing, const Matrix& x, const Matrix& rows);

void address(const Call& call, const ExchangePlan& plan);

void unsort(const Call& call, const Routing& routing, const float* first, const float* second,
            const SlotValues& out);

}  // namespace moefuse::cuda
