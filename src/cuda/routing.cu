// The assertions here check the caller's input, and belong in every build.
#undef NDEBUG

#include "cuda/routing.hpp"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstdio>

#include "core/integers.hpp"
#include "cuda/dispatch.cuh"
#include "cuda/early_launch.cuh"
#include "cuda/plan_entry.cuh"
#include "cuda/vector.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kLeastSortWarps = 8;
constexpr int kMostSortWarps = 32;
constexpr int kSortSharedInts = 48 * 1024 / int{sizeof(int)};  // what a kernel gets without asking

// Each warp has a table of the experts in shared memory, and the thread block has one more. Those
// tables are added up one after the other, so few slots take few warps.
int sort_warps(int slots, int experts) {
  const int wanted = std::clamp(ceil_div(slots, kWarpSize), kLeastSortWarps, kMostSortWarps);
  return smaller(wanted, kSortSharedInts / experts - 1);
}
static_assert(kSortSharedInts / kMaxExperts > 1);

// One thread block's part in the sort. Its warps take consecutive runs of its chunk.
//
// Blocks past the chunks are *planners*. They follow the first block until it knows the counts, and
// make the plan while it places its slots. A kernel of its own would add a third to a small sort.
class ChunkSorter {
 public:
  __device__ ChunkSorter(const SlotSort& sort, const Slots& slots) : sort_(sort), slots_(slots) {
    const int run = round_up(ceil_div(slots.count(), sort.chunks * warps()), kWarpSize);
    begin_ = (chunk() * warps() + warp_index()) * run;
    end_ = smaller(begin_ + run, slots.count());
  }

  // Leaves each warp's counts in its table.
  __device__ void count() const {
    int* counts = table(warp_index());
    for (int expert = lane_index(); expert < sort_.experts; expert += kWarpSize) counts[expert] = 0;
    __syncwarp();
#pragma unroll 4
    for (int slot = begin_ + lane_index(); slot < end_; slot += kWarpSize) {
      if (const int expert = expert_of(slot); expert >= 0) atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
  }

  __device__ void publish_counts() const {
    for_each_expert([&](int expert) {
      int sum = 0;
      for (int warp = 0; warp < warps(); ++warp) sum += table(warp)[expert];
      sort_.chunk_counts[chunk() * sort_.experts + expert] = sum;
    });
  }

  // Turns a warp's count of an expert's slots into how many of them precede its own, and leaves the
  // expert's total in the block's table.
  __device__ void count_earlier() const {
    for_each_expert([&](int expert) {
      int earlier = 0;
      int later = 0;
#pragma unroll 16
      for (int other = 0; other < sort_.chunks; ++other) {
        const int count = other != chunk() ? sort_.chunk_counts[other * sort_.experts + expert] : 0;
        (other < chunk() ? earlier : later) += count;
      }
      for (int warp = 0; warp < warps(); ++warp) {
        const int own = table(warp)[expert];
        table(warp)[expert] = earlier;
        earlier += own;
      }
      table(warps())[expert] = earlier + later;
    });
    __syncthreads();
  }

  // Turns those totals into each expert's first row. A planner's first table gets the counts.
  __device__ void find_first_rows(const Routing& routing) const {
    if (warp_index() == 0) {
      int* totals = table(warps());
      for (int first = 0, earlier = 0; first < sort_.experts; first += kWarpSize) {
        const int expert = first + lane_index();
        const int own = expert < sort_.experts ? totals[expert] : 0;
        const int through_own = earlier + sum_through_lane(own);
        if (expert < sort_.experts) {
          totals[expert] = through_own - own;
          if (is_planner()) table(0)[expert] = routing.fitting(through_own - own, own);
        }
        earlier = from_lane(through_own, kWarpSize - 1);
      }
    }
    __syncthreads();
  }

  __device__ void place(const Routing& routing) const {
    int* earlier = table(warp_index());
    for (int first = begin_; first < end_; first += kWarpSize) {
      const int slot = first + lane_index();
      const int expert = slot < end_ ? expert_of(slot) : -1;
      const unsigned alike = __match_any_sync(kAllLanes, expert);
      const int rank = __popc(alike & ((1U << lane_index()) - 1));
      const int row = expert >= 0 ? table(warps())[expert] + earlier[expert] + rank : kSkippedSlot;
      __syncwarp();
      if (expert >= 0 && rank == 0) earlier[expert] += __popc(alike);
      __syncwarp();
      if (slot < end_) routing.place(slot, slot / slots_.top_k, slot % slots_.top_k, row);
    }
  }

  [[nodiscard]] __device__ bool is_planner() const { return block() >= sort_.chunks; }

  __device__ void make_plan(const Plan& plan, int* work_counters) const {
    const int planners = static_cast<int>(gridDim.x) - sort_.chunks;
    for (int expert = (block() - sort_.chunks) * warps() + warp_index(); expert <= plan.experts;
         expert += planners * warps()) {
      make_plan_entry(table(0), expert, plan, work_counters);
    }
  }

 private:
  static __device__ int block() { return static_cast<int>(blockIdx.x); }
  [[nodiscard]] __device__ int chunk() const { return is_planner() ? 0 : block(); }
  static __device__ int warps() { return static_cast<int>(blockDim.x / kWarpSize); }

  static __device__ int sum_through_lane(int value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int below = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value += below;
    }
    return value;
  }

  [[nodiscard]] __device__ int* table(int index) const {
    extern __shared__ int tables[];
    return &tables[std::ptrdiff_t{index} * sort_.experts];
  }

  template <class Body>
  __device__ void for_each_expert(Body body) const {
    for (auto expert = static_cast<int>(threadIdx.x); expert < sort_.experts;
         expert += warps() * kWarpSize) {
      body(expert);
    }
  }

  // Negative if the slot is skipped.
  [[nodiscard]] __device__ int expert_of(int slot) const {
    const int token = slot / slots_.top_k;
    const int k = slot % slots_.top_k;
    const long long id = slots_.expert_ids.integer(token, k);
    if (!is_valid_id(id, slots_.experts)) refuse(token, k, id, slots_.experts);
    return slots_.key(token, k, id);
  }

  static __device__ void refuse(int token, int k, long long id, int experts) {
    printf(
        "moefuse: expert_ids[%d, %d]: expected 0 to %d, or -1 or %d to skip the slot, got %lld\n",
        token, k, experts - 1, experts, id);
    assert(is_valid_id(id, experts));
  }

  const SlotSort& sort_;
  const Slots& slots_;
  int begin_;
  int end_;
};

__global__ void __launch_bounds__(kMostSortWarps* kWarpSize, 1)
    count_slots_kernel(const __grid_constant__ SlotSort sort, const __grid_constant__ Slots slots) {
  const ChunkSorter sorter(sort, slots);
  sorter.count();
  sorter.publish_counts();
}

// It counts its own chunk again, so a single chunk needs no other kernel.
__global__ void __launch_bounds__(kMostSortWarps* kWarpSize, 1)
    place_slots_kernel(const __grid_constant__ SlotSort sort,
                       const __grid_constant__ Routing routing, Plan plan, int* work_counters) {
  take_turn();
  const ChunkSorter sorter(sort, routing.slots);
  sorter.count();
  sorter.count_earlier();
  sorter.find_first_rows(routing);
  sorter.is_planner() ? sorter.make_plan(plan, work_counters) : sorter.place(routing);
}

constexpr int kThreads = 256;

// In the two kernels below, a thread has one vector of a token.
struct OwnVector {
  int token;  // past the last, for a thread that has none
  int column;

  static LaunchShape shape_for(const Matrix& tokens) {
    const std::int64_t vectors = std::int64_t{tokens.rows} * (tokens.columns / kVectorElements);
    return {dim3(static_cast<unsigned>(ceil_div(vectors, std::int64_t{kThreads}))), kThreads};
  }

  static __device__ OwnVector of(const Matrix& tokens) {
    const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
    const int vectors = tokens.columns / kVectorElements;
    const auto token = static_cast<int>(index / vectors);
    return {token, static_cast<int>(index - std::int64_t{token} * vectors) * kVectorElements};
  }
};

// The loads of several slots are in flight at once.
template <class T>
__global__ void combine_kernel(const int* row_of_slot, int top_k, Matrix rows, Matrix y) {
  constexpr int kSlotsAtOnce = 4;
  const auto [token, column] = OwnVector::of(y);
  take_turn();
  if (token >= y.rows) return;

  Floats sums{};
  for (int first = 0; first < top_k; first += kSlotsAtOnce) {
    int own_rows[kSlotsAtOnce];
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      own_rows[i] = first + i < top_k ? row_of_slot[token * top_k + first + i] : kSkippedSlot;
    }
    Vector terms[kSlotsAtOnce];
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      terms[i] = load_once_if(own_rows[i] != kSkippedSlot, vector_at(rows, own_rows[i], column));
    }
#pragma unroll
    for (const Vector& term : terms) {
      const Floats values = unpack<T>(term);
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) sums[i] += values[i];
    }
  }
  *vector_at(y, token, column) = pack<T>(sums);
}

__global__ void spread_kernel(const int* __restrict__ row_of_slot, int top_k, Matrix x,
                              Matrix rows) {
  const auto [token, column] = OwnVector::of(x);
  if (token >= x.rows) return;
  const Vector values = *vector_at(x, token, column);
#pragma unroll 8
  for (int k = 0; k < top_k; ++k) {
    const int row = row_of_slot[token * top_k + k];
    if (row != kSkippedSlot) *vector_at(rows, row, column) = values;
  }
}

// In these two, a thread has one slot.
LaunchShape thread_per_slot(const Slots& slots) {
  return {dim3(ceil_div(slots.count(), kThreads)), kThreads};
}

// There are few loads, so a warp adds to each only once.
__device__ void count_in_warp(int* loads, int load) {
  const unsigned alike = __match_any_sync(kAllLanes, load);
  if (load != kNoLoad && lane_index() == __ffs(static_cast<int>(alike)) - 1) {
    atomicAdd(&loads[load], __popc(alike));
  }
}

__global__ void address_kernel(const __grid_constant__ ExchangePlan plan, Plan ranks) {
  const auto slot = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const auto first_row = [&](int rank) { return ranks.first_row(rank); };
  const SlotLoads loads =
      slot < plan.sorted.slots.count() ? plan.address(slot, first_row) : SlotLoads{};
  count_in_warp(plan.loads, loads.of_parcel);
  count_in_warp(plan.loads, loads.of_slot);
}

__global__ void unsort_kernel(Routing routing, const float* first, const float* second,
                              SlotValues out) {
  const auto slot = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (slot < routing.slots.count()) routing.unsort(slot, first, second, out);
}

}  // namespace

SlotSort SlotSort::take(Arena& arena, const Batch& batch) {
  // Every chunk reads the counts of all others, and every lane takes its slots one after the other.
  constexpr int kMostChunks = 64;
  constexpr int kLeastLaneSlots = 2;
  const int experts = batch.counts.experts;
  const int least_slots = kLeastLaneSlots * kWarpSize * sort_warps(batch.slots, experts);
  const int chunks = std::clamp(ceil_div(batch.slots, least_slots), 1, kMostChunks);
  return {experts, chunks, arena.take<int>(static_cast<std::size_t>(chunks) * experts)};
}

void sort_and_plan(const Call& call, const SlotSort& sort, const Routing& routing,
                   int* work_counters) {
  constexpr int kMostPlanners = 128;
  const int warps = sort_warps(routing.slots.count(), sort.experts);
  LaunchShape shape{dim3(sort.chunks), warps * kWarpSize, sizeof(int) * (warps + 1) * sort.experts};
  if (sort.chunks > 1) launch(count_slots_kernel, shape, call.queue, sort, routing.slots);
  shape.blocks.x += smaller(ceil_div(sort.experts + 1, warps), kMostPlanners);
  launch_early<place_slots_kernel>(shape, call.queue, sort, routing, call.plan, work_counters);
}

void combine(const Call& call, const Routing& routing, const Matrix& rows, const Matrix& y) {
  visit_element(call.dtype, [&](auto element) {
    launch_early<combine_kernel<decltype(element)>>(
        OwnVector::shape_for(y), call.queue, routing.row_of_slot, routing.slots.top_k, rows, y);
  });
}

void spread(const Call& call, const Routing& routing, const Matrix& x, const Matrix& rows) {
  launch(spread_kernel, OwnVector::shape_for(x), call.queue, routing.row_of_slot,
         routing.slots.top_k, x, rows);
}

void address(const Call& call, const ExchangePlan& plan) {
  launch(address_kernel, thread_per_slot(plan.sorted.slots), call.queue, plan, call.plan);
}

void unsort(const Call& call, const Routing& routing, const float* first, const float* second,
            const SlotValues& out) {
  launch(unsort_kernel, thread_per_slot(routing.slots), call.queue, routing, first, second, out);
}

}  // namespace moefuse::cuda
