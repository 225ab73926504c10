// A warp makes one atom at a time, and a lane one piece of it. A row of thread blocks takes a
// tensor.
//
// The assertion here checks the caller's input, and belongs in every build.
#undef NDEBUG

#include "cuda/swizzle.hpp"

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <cstdio>

#include "core/integers.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8;
static_assert(ScaleAtom::kPieces == kWarpSize);

// Descriptions travel as a kernel argument, which needs no pinned memory and no synchronisation,
// and which a CUDA graph captures by value. A launch takes longer the larger its argument is.
constexpr int kWeightsPerLaunch = 256;
constexpr int kTensorsPerLaunch = 128;

template <class Item, int kCount>
struct Carried {
  Item items[kCount];
};

struct WeightAddresses {
  void* values;
  void* scales;
};

// Enough blocks for the largest tensor, or else to fill a GPU many times over.
LaunchShape shape_for(std::int64_t most_atoms, int tensors) {
  constexpr int kMostBlocks = 16384;
  const std::int64_t blocks = std::clamp<std::int64_t>(ceil_div<std::int64_t>(most_atoms, kWarps),
                                                       1, ceil_div(kMostBlocks, tensors));
  return {dim3(blocks, tensors), kWarps * kWarpSize};
}

template <class PieceOf>
__device__ __forceinline__ void write_atoms(ScaleAtom* target, std::int64_t atoms,
                                            PieceOf piece_of) {
  for (std::int64_t atom = blockIdx.x * kWarps + warp_index(); atom < atoms;
       atom += std::int64_t{gridDim.x} * kWarps) {
    target[atom].pieces[lane_index()] = piece_of(atom, lane_index());
  }
}

__device__ __forceinline__ void write_swizzled(const MicroscaledMatrix& source, ScaleAtom* target) {
  write_atoms(target, source.atoms(),
              [&](std::int64_t atom, int piece) { return source.swizzled_piece(atom, piece); });
}

__device__ __forceinline__ void write_broadcast(const ScaleBroadcast& job) {
  write_atoms(job.target, job.atoms(), [&](std::int64_t atom, int piece) {
    return job.piece_of(atom, piece, [](float scale) {
      if (lane_index() == __ffs(static_cast<int>(__activemask())) - 1) {
        printf("moefuse: scales: expected powers of two, got %g\n", scale);
      }
      assert(PowerOfTwo::holds(scale));
    });
  });
}

__device__ __forceinline__ void write_zeros(ScaleAtom* first, const ScaleAtom* end) {
  write_atoms(first, end - first, [](std::int64_t, int) { return ScaleAtom::Piece{}; });
}

// In both kernels for groups, one more row of thread blocks zeroes what is spare.
__global__ void swizzle_groups_kernel(Plan plan, MicroscaledTensor source, ScaleAtom* target,
                                      const ScaleAtom* end) {
  const auto expert = static_cast<int>(blockIdx.y);
  const RowTotals& earlier = plan.starts[expert];
  target += source.scale_bytes(earlier) / ScaleAtom::kBytes;
  if (expert < plan.experts) {
    write_swizzled(source.group_after(earlier, plan.count(expert)), target);
  } else {
    write_zeros(target, end);
  }
}

__global__ void pack_kernel(WeightPacking job,
                            const __grid_constant__ Carried<WeightAddresses, kWeightsPerLaunch> all,
                            int first) {
  const auto expert = static_cast<int>(first + blockIdx.y);
  auto [values, scales] = all.items[blockIdx.y];
  if (job.buffer != nullptr) {
    const MicroscaledMatrix source = job.source.matrix_at(values, 0, scales, job.source.rows);
    scales = job.buffer + expert * source.atoms();
    write_swizzled(source, static_cast<ScaleAtom*>(scales));
  }
  if (job.value_table == nullptr || blockIdx.x != 0 || threadIdx.x != 0) return;
  job.value_table[expert] = values;
  job.scale_table[expert] = scales;
}

template <int kCount>
__global__ void broadcast_kernel(const __grid_constant__ Carried<ScaleBroadcast, kCount> jobs) {
  write_broadcast(jobs.items[blockIdx.y]);
}

__global__ void broadcast_groups_kernel(Plan plan, GroupedBroadcast job, const ScaleAtom* end) {
  const auto expert = static_cast<int>(blockIdx.y);
  if (expert < plan.experts) {
    write_broadcast(job.group_after(plan.starts[expert], plan.count(expert)));
  } else {
    write_zeros(job.target + job.atoms(plan.starts[expert]), end);
  }
}

__global__ void broadcast_blocks_kernel(Plan plan, Blocks blocks, ScaleAtom* target) {
  const std::int64_t atoms = std::int64_t{plan.starts[plan.experts].blocks} * blocks.width;
  write_atoms(target, atoms, [&](std::int64_t atom, int piece) {
    const Block& block =
        blocks.at(static_cast<int>(atom / blocks.width), static_cast<int>(atom % blocks.width));
    return broadcast_piece(piece, [&](int line) { return block.scales[Block::scale_index(line)]; });
  });
}

template <int kCount>
void broadcast_in_launches_of(const Call& call, const std::vector<ScaleBroadcast>& jobs) {
  for (std::size_t first = 0; first < jobs.size(); first += kCount) {
    const auto count = static_cast<int>(std::min<std::size_t>(kCount, jobs.size() - first));
    Carried<ScaleBroadcast, kCount> carried{};
    std::int64_t most_atoms = 0;
    for (int i = 0; i < count; ++i) {
      carried.items[i] = jobs[first + i];
      most_atoms = std::max(most_atoms, carried.items[i].atoms());
    }
    launch(broadcast_kernel<kCount>, shape_for(most_atoms, count), call.queue, carried);
  }
}

}  // namespace

void swizzle(const Call& call, const MicroscaledTensor& source, ScaleAtom* target,
             std::int64_t bytes) {
  const std::int64_t atoms = bytes / ScaleAtom::kBytes;
  launch(swizzle_groups_kernel, shape_for(atoms, call.plan.experts + 1), call.queue, call.plan,
         source, target, target + atoms);
}

void pack(const Call& call, const WeightPacking& job) {
  const int experts = job.source.scales.experts;
  const std::int64_t atoms = job.buffer != nullptr ? job.source.matrix_of_stack(0).atoms() : 0;
  for (int first = 0; first < experts; first += kWeightsPerLaunch) {
    const int count = std::min(kWeightsPerLaunch, experts - first);
    Carried<WeightAddresses, kWeightsPerLaunch> carried{};
    for (int i = 0; i < count; ++i) {
      const MicroscaledMatrix matrix = job.source.matrix_of_stack(first + i);
      carried.items[i] = {matrix.values, matrix.scales};
    }
    launch(pack_kernel, shape_for(atoms, count), call.queue, job, carried, first);
  }
}

void broadcast(const Call& call, const std::vector<ScaleBroadcast>& jobs) {
  constexpr int kFew = Weights::kMostParts;
  jobs.size() <= kFew ? broadcast_in_launches_of<kFew>(call, jobs)
                      : broadcast_in_launches_of<kTensorsPerLaunch>(call, jobs);
}

void broadcast(const Call& call, const GroupedBroadcast& job, std::int64_t bytes) {
  const std::int64_t atoms = bytes / ScaleAtom::kBytes;
  launch(broadcast_groups_kernel, shape_for(atoms, call.plan.experts + 1), call.queue, call.plan,
         job, job.target + atoms);
}

void broadcast(const Call& call, const Blocks& blocks, ScaleAtom* target) {
  const std::int64_t row_blocks = most_row_blocks(call.rows, call.plan.experts);
  launch(broadcast_blocks_kernel, shape_for(row_blocks * blocks.width, 1), call.queue, call.plan,
         blocks, target);
}

}  // namespace moefuse::cuda
