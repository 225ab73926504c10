// The meeting point of mainloops and epilogues: 16 lines of one slab of a finished product, in
// shared memory. It turns the tensor cores' fragments into whole vectors of a row, so an epilogue
// knows nothing of the instruction that made them.
#pragma once

#include <cstdint>
#include <limits>

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/tile.hpp"
#include "cuda/vector.cuh"
#include "numerics/row_scalars.hpp"

namespace moefuse::cuda {

constexpr int kStripVectors = kSlabColumns / kVectorElements;

// 16 lines of 128 values. The extra vector of each line spreads a column, which is what stmatrix
// writes, over all banks. The skew does the same for two lines each of four consecutive strips,
// which is what BlockLines reads to transpose them.
template <int kValueBytes>
struct StripOf {
  static constexpr int kLineVectors = kSlabColumns * kValueBytes / kVectorBytes;

  Vector vectors[kStripLines][kLineVectors + 1];
  Vector skew[2];
};

using StripBuffer = StripOf<2>;

constexpr int kSlabStrips = kTileLines / kStripLines;
using SlabBuffer = StripBuffer[kSlabStrips];

// A buffer holds 128 columns rounded to the compute type, line l in row l.
struct RoundedStrips {
  static constexpr int kBoxes = kSlabBoxes;
  static constexpr int kTogether = 1;  // how many consecutive strips an epilogue takes at once
};

// Or the same values transposed. Four strips make a whole cache line of each column.
struct TransposedStrips {
  static constexpr int kBoxes = kSlabBoxes;
  static constexpr int kTogether = 4;

  // Lines 0 to 7 of a column, or for `half` 1 the rest. Eight consecutive columns fill all banks,
  // and so do the halves of one column in four consecutive buffers.
  template <class Buffer>
  static __device__ auto& vector_of(Buffer& buffer, int column, int half) {
    return buffer.vectors[column / kStripVectors * 2 + half][column % kStripVectors];
  }
};

// Or 64 columns of FP32 sums, and then a slab is one box.
struct Fp32Strips {
  static constexpr int kBoxes = 1;
  static constexpr int kTogether = 1;

  // Fragments arrive as 32 bytes of four consecutive lines, which two rows apart fill all banks.
  static __device__ int row_of(int line) { return line % 8 * 2 + line / 8; }
};

// Or no finisher takes them. The warps that made a tile run its epilogue themselves, together, and
// it has the buffers to use as it likes: see quantizing_epilogues.cuh.
struct WholeTiles {
  static constexpr int kBoxes = kSlabBoxes;
  static constexpr int kTogether = 1;
};

// The kCostInDepth of an epilogue that leaves the finishers little to do, and of one that waits for
// loads.
constexpr int kAlwaysHidden = 0;
constexpr int kNeverHidden = std::numeric_limits<int>::max();

// Where a strip belongs in the output.
struct Strip {
  int expert;
  int slab;                  // counted along the whole output
  int origin;                // line l is output row origin + l
  int line_begin;            // the tile's, counted from this strip
  int line_end;              //
  std::uint32_t live_lines;  // bit l is clear if line l is padding

  __device__ Strip(const Tile& tile, int first_line, int slab_in_output)
      : expert(tile.expert),
        slab(slab_in_output),
        origin(tile.origin + first_line),
        line_begin(tile.line_begin - first_line),
        line_end(tile.line_end - first_line),
        live_lines(lines_below(line_end) & ~lines_below(line_begin)) {}

  [[nodiscard]] __device__ bool has_line(int line) const { return (live_lines >> line & 1U) != 0; }

  [[nodiscard]] __device__ float scale_of(int line, const RowScalars& scales) const {
    return has_line(line) ? load_scale(scales, origin + line) : 0.0F;
  }

  // Called by a whole warp.
  __device__ void prefetch_scales(const RowScalars& scales) const {
    const std::size_t offset = (origin + lane_index()) * scales.stride * size_of(scales.dtype);
    prefetch_to_l2_if(scales && has_line(lane_index()), static_cast<char*>(scales.data) + offset);
  }

 private:
  static __device__ std::uint32_t lines_below(int line) {
    return (1U << larger(0, smaller(line, kStripLines))) - 1;
  }
};

// A warp walks down a strip in passes. kLanes lanes share a line, and each keeps to its column.
template <int kLanes>
class StripWalk {
 public:
  static constexpr int kLinesPerPass = kWarpSize / kLanes;
  static constexpr int kPasses = kStripLines / kLinesPerPass;

  static __device__ int vector() { return lane_index() % kLanes; }
  static __device__ int line(int pass) { return pass * kLinesPerPass + lane_index() / kLanes; }

  static __device__ Vector read(const StripBuffer& buffer, int pass, int vector) {
    return buffer.vectors[line(pass)][vector];
  }

  // A warp keeps one value per line in one register: of the lanes that share lines, the v-th keeps
  // the value of pass v. Lanes past the last pass get a line past the strip.
  static __device__ int kept_line() { return line(vector()); }
  static __device__ float kept_value(float kept, int pass) {
    return __shfl_sync(kAllLanes, kept, pass, kLanes);
  }

  // This lane's walk through the strip's rows of `matrix`. It skips padding lines, and skips
  // everything without `has_column` or if the matrix is absent.
  __device__ StripWalk(const Strip& strip, const Matrix& matrix, int column, bool has_column)
      : first_(vector_at(matrix, strip.origin + line(0), column)),
        step_(matrix.stride * (kLinesPerPass * sizeof(std::uint16_t))),
        live_lines_(matrix && has_column ? strip.live_lines >> line(0) : 0) {}

  // `ahead` counts vectors to the right of the lane's column.
  [[nodiscard]] __device__ Vector load(int pass, int ahead = 0) const {
    return load_once_if(live(pass), at(pass, ahead));
  }
  __device__ void store(int pass, Vector value, int ahead = 0) const {
    store_once_if(live(pass), at(pass, ahead), value);
  }
  __device__ void store_for_next_kernel(int pass, Vector value) const {
    store_if(live(pass), at(pass, 0), value);
  }
  __device__ void prefetch(int pass, int ahead = 0) const {
    prefetch_to_l2_if(live(pass), at(pass, ahead));
  }

  // Moves pass 0 down the strip. Passes beyond its end are skipped like padding.
  __device__ void skip(int passes) {
    first_ = at(passes, 0);
    live_lines_ >>= passes * kLinesPerPass;
  }

 private:
  [[nodiscard]] __device__ bool live(int pass) const {
    return (live_lines_ & 1U << (pass * kLinesPerPass)) != 0;
  }
  [[nodiscard]] __device__ __forceinline__ Vector* at(int pass, unsigned ahead) const {
    Vector* vector = first_;
#pragma unroll
    for (int i = 0; i < pass; ++i) vector = bytes_after(vector, step_);
    return bytes_after(vector, ahead * kVectorBytes);
  }

  Vector* first_;
  std::uint64_t step_;  // in bytes
  std::uint32_t live_lines_;
};

}  // namespace moefuse::cuda
