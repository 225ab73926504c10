// A thread block takes 128 x 128 values. It stages them in shared memory, from where it can read
// rows and columns alike.
#include "cuda/quantize.hpp"

#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "cuda/block_lines.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/vector.cuh"
#include "numerics/fp8.hpp"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = kSlabStrips * kWarpSize;

// Enough thread blocks on an SM that some are always loading.
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 4 ? 2 : 4;

__device__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// Which values a thread block has. Those next to each other in a row of the tensor run together.
struct Square {
  int row_block;     // along the whole matrix
  int column_block;  //
  int expert;        // the number of experts, among the spare rows
  int first_row;     // within its group
  Matrix group;      // the rows of the tensor that make up its group

  static __device__ Square numbered(int columns) {
    const auto index = static_cast<int>(blockIdx.x);
    return {index / blocks_in(columns), index % blocks_in(columns), 0, 0, {}};
  }

  template <class T>
  static __device__ Square of_batch(const Plan& plan, const Matrix& x) {
    Square square = numbered(x.columns);
    square.expert = plan.find_expert(
        [&](const ExpertStart& start) { return start.blocks <= square.row_block; });
    const ExpertStart& start = plan.starts[square.expert];
    const int end_row = square.expert < plan.experts ? plan.first_row(square.expert + 1) : x.rows;
    square.first_row = (square.row_block - start.blocks) * kBlockSize;
    square.group = {x.at<T>(start.rows), end_row - start.rows, x.columns, x.stride};
    return square;
  }

  template <class T>
  static __device__ Square of_stack(const ExpertMatrices& stack) {
    Square square = numbered(stack.stored.columns);
    square.expert = static_cast<int>(blockIdx.y);
    square.first_row = square.row_block * kBlockSize;
    square.group = stack.stored_by<T>(square.expert);
    return square;
  }

  [[nodiscard]] __device__ int first_column() const { return column_block * kBlockSize; }
};

// The same square in the job's quantized form.
struct QuantizedSquare : Square {
  QuantizedGroup quantized;
  bool is_spare;

  template <class T>
  static __device__ QuantizedSquare of(const Plan& plan, const Quantization& job) {
    if (!job.grouped) {
      const Square square = of_stack<T>(job.tensor);
      return {square, job.layout.group_of_stack(square.expert, square.group.rows), false};
    }
    const Square square = of_batch<T>(plan, job.tensor.stored);
    return {square, job.layout.group_after(plan.starts[square.expert], square.group.rows),
            square.expert == plan.experts};
  }
};

// Zeros stand in for whatever lies past the group's edges or its first `rows`.
template <class T>
__device__ __forceinline__ StripOf<sizeof(T)>* stage(const Square& square, int rows) {
  using Staged = StripOf<sizeof(T)>;
  constexpr int kValues = kVectorBytes / sizeof(T);
  constexpr int kLinesPerPass = kWarpSize / Staged::kLineVectors;
  extern __shared__ Vector dynamic_shared[];
  auto* strips = reinterpret_cast<Staged*>(dynamic_shared);

  const int vector = lane_index() % Staged::kLineVectors;
  const int column = square.first_column() + vector * kValues;
  const int bytes = larger(0, smaller(kValues, square.group.columns - column)) * int{sizeof(T)};
#pragma unroll
  for (int pass = 0; pass < kStripLines / kLinesPerPass; ++pass) {
    const int line = pass * kLinesPerPass + lane_index() / Staged::kLineVectors;
    const int row = square.first_row + warp_index() * kStripLines + line;
    const bool exists = row < rows && bytes > 0;
    start_copy(&strips[warp_index()].vectors[line][vector],
               exists ? square.group.at<T>(row, column) : square.group.data, exists ? bytes : 0);
  }
  wait_for_copies();
  __syncthreads();
  return strips;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    quantize_blocks_kernel(Plan plan, Matrix x, BlockCopies copies, bool power_of_two) {
  const Square square = Square::of_batch<T>(plan, x);
  if (square.expert == plan.experts) return;
  const auto* strips = stage<T>(square, square.group.rows);
  const auto store = [&](const BlockLines<T>& lines, const Blocks& copy) {
    lines.store(copy.at(square.row_block, square.column_block), warp_index(), power_of_two);
  };
  if (copies.rowwise) store(BlockLines<T>::rows_of(strips[warp_index()]), copies.rowwise);
  if (copies.columnwise) store(BlockLines<T>::columns_of(strips, warp_index()), copies.columnwise);
}

// Of the values of all threads, which are not negative and so compare as integers.
__device__ float largest_in_thread_block(float value) {
  __shared__ std::uint32_t of_warp[kSlabStrips];
  of_warp[warp_index()] = __reduce_max_sync(kAllLanes, __float_as_uint(value));
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kAllLanes, of_warp[lane_index() % kSlabStrips]));
}

// Copies up to 128 bytes to any address: whole words, and single bytes at the two ends.
__device__ __forceinline__ void store_line(std::uint8_t* target, const Vector* shared, int bytes) {
  const int lane = lane_index();
  const int head = smaller(bytes, static_cast<int>(-reinterpret_cast<std::uintptr_t>(target) % 4));
  const int words = (bytes - head) / 4;
  if (lane < words) {
    const auto* source = reinterpret_cast<const std::uint32_t*>(shared) + lane;
    reinterpret_cast<std::uint32_t*>(target + head)[lane] =
        __funnelshift_r(source[0], source[1], 8 * head);
  }
  const int byte = lane < head ? lane : lane + 4 * words;
  if (byte < bytes) target[byte] = reinterpret_cast<const std::uint8_t*>(shared)[byte];
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    // NOLINTNEXTLINE(readability-function-cognitive-complexity): its loops are all unrolled
    quantize_tensor_kernel(Plan plan, Quantization job, bool power_of_two) {
  using Lines = BlockLines<T>;
  const auto square = QuantizedSquare::of<T>(plan, job);
  if (square.first_row >= square.group.rows) return;
  auto* strips = stage<T>(square, square.is_spare ? 0 : square.group.rows);
  auto& own_strip = strips[warp_index()];

  const QuantizedLayout& layout = job.layout;
  const QuantizedGroup& group = square.quantized;
  const Lines lines =
      layout.columnwise ? Lines::columns_of(strips, warp_index()) : Lines::rows_of(own_strip);
  const int first_line =
      (layout.columnwise ? square.first_column() : square.first_row) + warp_index() * kStripLines;
  const int first_depth = layout.columnwise ? square.first_row : square.first_column();
  const int live_lines = layout.lines(group) - first_line;
  const int live_depth = smaller(kBlockSize, layout.depth(group) - first_depth);

  float multipliers[Lines::kLines] = {};
  if constexpr (!std::is_same_v<T, Float8>) {
    float amax[Lines::kLines] = {lines.amax(0), lines.amax(1)};
    if (layout.square) amax[0] = amax[1] = largest_in_thread_block(fmaxf(amax[0], amax[1]));
    const bool stores_scales = layout.square ? threadIdx.x == 0 : Lines::depth(0) == 0;
#pragma unroll
    for (int i = 0; i < Lines::kLines; ++i) {
      const BlockScale scale = BlockScale::of<T>(amax[i], power_of_two);
      multipliers[i] = scale.multiplier;
      if (stores_scales && !square.is_spare && Lines::line(i) < live_lines) {
        job.scales[layout.scale_index(group, first_line + Lines::line(i), first_depth)] =
            scale.stored;
      }
    }
  }

  // Lines of a whole number of vectors are stored from registers. The others, such as the columns
  // of an expert with any count, begin at any byte, and take another trip through shared memory.
  // That is a quarter slower. Wider stores do not help, nor does passing each line's odd bytes on
  // to the square below.
  const auto line_at = [&](int line) {
    return job.values + layout.value_index(group, first_line + line, first_depth);
  };
  const bool is_aligned = (group.first_value | layout.depth(group)) % kVectorBytes == 0;
  if (!is_aligned) __syncthreads();
#pragma unroll
  for (int i = 0; i < Lines::kLines; ++i) {
#pragma unroll
    for (int chunk = 0; chunk < Lines::kChunks; ++chunk) {
      const Vector values = lines.cast(i, chunk, multipliers[i]);
      if (!is_aligned) {
        own_strip.vectors[Lines::line(i)][Lines::depth(chunk) / kVectorBytes] = values;
      } else if (Lines::line(i) < live_lines && Lines::depth(chunk) < live_depth) {
        *reinterpret_cast<Vector*>(line_at(Lines::line(i)) + Lines::depth(chunk)) = values;
      }
    }
  }
  if (is_aligned) return;
  __syncwarp();
#pragma unroll 4
  for (int line = 0; line < smaller(kStripLines, live_lines); ++line) {
    store_line(line_at(line), own_strip.vectors[line], live_depth);
  }
}

__global__ void dequantize_kernel(Plan plan, Quantization job) {
  const auto square = QuantizedSquare::of<float>(plan, job);
  const auto thread = static_cast<int>(threadIdx.x);
  const int column = square.first_column() + thread % kBlockSize;
  if (column >= square.group.columns) return;
  const int end_row = smaller(square.first_row + kBlockSize, square.group.rows);
  for (int row = square.first_row + thread / kBlockSize; row < end_row;
       row += kThreads / kBlockSize) {
    *square.group.at<float>(row, column) =
        square.is_spare ? 0.0F : job.dequantized(square.quantized, row, column);
  }
}

dim3 squares_of(const Plan& plan, const Quantization& job) {
  const Matrix& matrix = job.tensor.stored;
  // The spare rows are one more group.
  const int row_blocks =
      job.grouped ? most_row_blocks(matrix.rows, plan.experts + 1) : blocks_in(matrix.rows);
  return {static_cast<unsigned>(row_blocks * blocks_in(matrix.columns)),
          static_cast<unsigned>(job.tensor.experts)};
}

template <class T>
constexpr std::size_t kStagedBytes = kSlabStrips * sizeof(StripOf<sizeof(T)>);

}  // namespace

void quantize(const Call& call, const Matrix& x, const BlockCopies& copies) {
  const dim3 squares(most_row_blocks(x.rows, call.plan.experts) * blocks_in(x.columns));
  visit_element(call.dtype, [&](auto element) {
    using T = decltype(element);
    launch(quantize_blocks_kernel<T>, {squares, kThreads, kStagedBytes<T>}, call.queue, call.plan,
           x, copies, call.power_of_two);
  });
}

void quantize(const Call& call, const Quantization& job) {
  const auto launch_for = [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, float>) {
      allow_shared_bytes(quantize_tensor_kernel<T>, kStagedBytes<T>);
    }
    launch(quantize_tensor_kernel<T>, {squares_of(call.plan, job), kThreads, kStagedBytes<T>},
           call.queue, call.plan, job, call.power_of_two);
  };
  if (job.dtype == DType::kFloat8) {
    launch_for(Float8{});
  } else if (job.dtype == DType::kFloat32) {
    launch_for(float{});
  } else {
    visit_element(job.dtype, launch_for);
  }
}

void dequantize(const Call& call, const Quantization& job) {
  launch(dequantize_kernel, {squares_of(call.plan, job), kThreads}, call.queue, call.plan, job);
}

}  // namespace moefuse::cuda
