// The narrow shape's mainloop for MXFP8 and NVFP4 weights whose depth is contiguous, which is how
// decoding meets them.
//
// No two of its warps share a weight. So the codes are staged as they are, far ahead, and each lane
// expands just those of its own fragments. The products are those of mainloop.cuh, in the same
// order.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "cuda/microcodes.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm80/loaders.cuh"
#include "cuda/sm80/mainloop.cuh"
#include "cuda/sm80/operands.cuh"
#include "cuda/sm80/shapes.cuh"
#include "cuda/vector.cuh"
#include "numerics/microscaled_layout.hpp"

namespace moefuse::cuda::sm80 {

// A stage holds this many steps.
constexpr int kDecodingSteps = 2;
constexpr int kDecodingDepth = kDecodingSteps * kStepDepth;

// One warp's 32 rows of the weights.
template <class Format>
class WarpWeights {
  static constexpr int kStepVectors = kStepDepth / values_per_byte(Format::kFormat) / kVectorBytes;
  static constexpr int kRowVectors = kDecodingSteps * kStepVectors;
  static constexpr int kStepBlocks = kStepDepth / block_size(Format::kFormat);

 public:
  using Staged = Vector[kWarpSize][kRowVectors + 1];  // so that eight rows lie in different banks

  __device__ WarpWeights(const MicroscaledMatrix& matrix, int first_row)
      : source_(matrix.value_at(first_row + copied_row(), copied_depth())),
        stride_(matrix.stride),
        rows_(matrix.lines - first_row),
        depth_(matrix.depth - copied_depth()),
        scales_(&matrix.scale_at(first_row + lane_index(), 0)) {}

  // Each call starts on the next stage's codes.
  __device__ __forceinline__ void load(Staged& staged) {
    const int rows = depth_ > 0 ? rows_ - copied_row() : 0;
#pragma unroll
    for (int below = 0; below < kWarpSize; below += kWarpSize / kRowVectors) {
      start_copy_or_clear(&staged[copied_row() + below][lane_index() % kRowVectors],
                          source_ + below * stride_, below < rows);
    }
    source_ += kRowVectors * sizeof(Vector);
    depth_ -= kDecodingDepth;
  }

  // Those of row `lane` in a stage, from the lowest byte on.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t read_scales(int stage, int stages) const {
    constexpr int kStageBlocks = kDecodingSteps * kStepBlocks;
    const unsigned block = stage * kStageBlocks;
    return load_read_only_if<std::uint32_t>(
        stage < stages && lane_index() < rows_,
        scales_ + std::size_t{block / ScaleAtom::kBlocks} * ScaleAtom::kBytes);
  }

  // Both slices of one of a stage's steps, given what read_scales() gave for the stage.
  template <class T>
  static __device__ __forceinline__ void expand(
      const Staged& staged, std::uint32_t scales, int stage, int step,
      Fragments<Narrow::kWarpSide> (&slices)[kStepSlices]) {
    const int first_vector = step * kStepVectors;
    const unsigned block = (stage * kDecodingSteps + step) * kStepBlocks;
    scales >>= block % ScaleAtom::kBlocks * 8;
    const std::uint32_t own_first = Codes<Format>::scale_pair(scales);
    const std::uint32_t own_last = Codes<Format>::scale_pair(scales >> 8 * (kStepBlocks - 1));
#pragma unroll
    for (int eighth = 0; eighth < kWarpSize / 8; ++eighth) {
      const int row = 8 * eighth + lane_index() / 4;
      const std::uint32_t first = from_lane(own_first, row);
      const std::uint32_t last = kStepBlocks > 1 ? from_lane(own_last, row) : first;
      const Vector values = own_codes(&staged[row][first_vector])
                                .template expand<T>(Vector{first, first, last, last});
      const auto put = [&](int slice, std::uint32_t low, std::uint32_t high) {
        const int word = eighth % 2 * 2;
        slices[slice].words[eighth / 2][word] = low;
        slices[slice].words[eighth / 2][word + 1] = high;
      };
      put(0, values.x, values.y);
      put(1, values.z, values.w);
    }
  }

 private:
  static __device__ int copied_row() { return lane_index() / kRowVectors; }
  static __device__ int copied_depth() {
    return lane_index() % kRowVectors * (kStepDepth / kStepVectors);
  }

  // Of every eight values of a row's step, an MMA takes the q-th two from lane q of four.
  static __device__ __forceinline__ Codes<Format> own_codes(const Vector* step) {
    const std::uint32_t q = lane_index() % 4;
    if constexpr (std::is_same_v<Format, Mxfp8>) {
      const std::uint32_t* words = &step->x + q / 2;
      const std::uint32_t halves = q % 2 == 0 ? 0x5410 : 0x7632;
      return {{permute(words[0], words[2], halves), permute(words[4], words[6], halves)}};
    } else {
      const Vector all = *step;
      const std::uint32_t bytes = 0x40 + q * 0x11;
      return {permute(permute(all.x, all.y, bytes), permute(all.z, all.w, bytes), 0x5410)};
    }
  }

  const std::uint8_t* source_;
  std::int64_t stride_;
  int rows_;
  int depth_;  // from this lane's next copy on
  const std::uint8_t* scales_;
};

template <class T, class Format>
struct DecodingMainloop {
  using Sums = SumsOf<Narrow>;
  using Right = WarpWeights<Format>;

  RowsAsLines a;
  MicroscaledWeights<Format, Contiguous::kDepth> b;

  // No copy is in flight afterwards, and no warp still reads a stage.
  __device__ __forceinline__ void multiply(Sums& sums, Stage<Narrow>* memory,
                                           const TileSides<Narrow>& sides) const {
#pragma unroll 1
    for (int part = 0; part < b.depth_parts(); ++part) {
      add_part(sums, reinterpret_cast<CodeStage*>(memory), sides, part);
      wait_for_copies();
      __syncthreads();
    }
  }

 private:
  struct CodeStage {
    Vector left[kDecodingSteps][Narrow::kLines * kOutputVectors];
    Right::Staged right[Narrow::kWarps];
  };
  static constexpr int kCodeStages = Narrow::kSharedBytes / sizeof(CodeStage);
  static_assert(kCodeStages >= 3);

  __device__ __forceinline__ void add_part(Sums& sums, CodeStage* ring,
                                           const TileSides<Narrow>& sides, int part) const {
    const Tile& tile = sides.tile;
    auto left =
        a.loader<Share<Narrow, Side::kLeft, Contiguous::kDepth>, T>(tile, sides.left(0), part);
    const WeightParts::Place at = b.place(sides.right_of_warp(), part);
    const PointerTables& tables = b.packed.tables[at.part];
    Right right(b.matrix_at(tables.values[tile.expert], tables.scales[tile.expert]), at.output);
    const auto fill = [&](CodeStage& stage) {
#pragma unroll
      for (auto& step : stage.left) left.load(step);
      right.load(stage.right[warp_index()]);
      close_copy_group();
    };

    const int steps = tile.depth / kStepDepth;
    const int stages = ceil_div(steps, kDecodingSteps);
    std::uint32_t next_scales = right.read_scales(0, stages);
#pragma unroll 1
    for (int slot = 0; slot < kCodeStages - 1; ++slot) fill(ring[slot]);
#pragma unroll 1
    for (int stage = 0, slot = 0, free = kCodeStages - 1; stage < stages; ++stage) {
      const std::uint32_t scales = next_scales;
      next_scales = right.read_scales(stage + 1, stages);
      wait_for_copy_groups<kCodeStages - 2>();
      __syncthreads();
      fill(ring[free]);
#pragma unroll
      for (int step = 0; step < kDecodingSteps; ++step) {
        if (step > 0 && stage * kDecodingSteps + step == steps) break;  // its scales are padding
        Sums::Operand rights[kStepSlices];
        Right::template expand<T>(ring[slot].right[warp_index()], scales, stage, step, rights);
#pragma unroll
        for (int slice = 0; slice < kStepSlices; ++slice) {
          Sums::Operand lefts;
          lefts.load<Side::kLeft, Contiguous::kDepth>(ring[slot].left[step], 0, slice);
          sums.add_product<T>(lefts, rights[slice]);
        }
      }
      free = slot;
      slot = slot == kCodeStages - 1 ? 0 : slot + 1;
    }
  }
};

}  // namespace moefuse::cuda::sm80
