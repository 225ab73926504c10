// A thread block stages its patch in shared memory, from where it can read rows and columns alike.
#include "cuda/quantize.hpp"

#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "cuda/block_lines.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/patch.cuh"
#include "cuda/unaligned_store.cuh"
#include "cuda/vector.cuh"
#include "numerics/fp8.hpp"

namespace moefuse::cuda {
namespace {

template <class T, bool kGathered>
__global__ void __launch_bounds__(kPatchThreads, kResidentPatches<T>)
    quantize_blocks_kernel(Plan plan, Matrix x, BlockCopies copies, bool power_of_two) {
  const auto patch = Patch<1>::of_batch<T>(plan, x);
  if (patch.expert == plan.experts) return;
  auto* strips = staged_strips<T>();
  patch.template stage<T, kGathered>(strips, patch.group.rows);
  const auto store = [&](const BlockLines<T>& lines, const Blocks& copy) {
    lines.store(copy.at(patch.down, patch.across), warp_index(), power_of_two);
  };
  if (copies.rowwise) store(BlockLines<T>::rows_of(strips[warp_index()]), copies.rowwise);
  if (copies.columnwise) store(BlockLines<T>::columns_of(strips, warp_index()), copies.columnwise);
}

// A patch, and its group in the job's quantized form.
template <int kFolds>
struct QuantizedPatch : Patch<kFolds> {
  QuantizedGroup quantized;
  bool is_spare;

  static dim3 grid(const Plan& plan, const Quantization& job) {
    // The spare rows are one more group.
    return job.grouped ? dim3(Patch<kFolds>::most_in_batch(job.tensor.stored, plan.experts + 1))
                       : Patch<kFolds>::all_in_stack(job.tensor);
  }

  template <class T>
  static __device__ QuantizedPatch of(const Plan& plan, const Quantization& job) {
    if (!job.grouped) {
      const auto patch = Patch<kFolds>::template of_stack<T>(job.tensor);
      return {patch, job.layout.group_of_stack(patch.expert, patch.group.rows), false};
    }
    const auto patch = Patch<kFolds>::template of_batch<T>(plan, job.tensor.stored);
    return {patch, job.layout.group_after(plan.starts[patch.expert], patch.group.rows),
            patch.expert == plan.experts};
  }
};

// Two folds are for columns with a scale each, which in a ragged batch begin at any byte. They
// halve the number of ends. Four would read too little of each row.
template <class T, int kFolds>
__global__ void __launch_bounds__(kPatchThreads, kResidentPatches<T>)
    // NOLINTNEXTLINE(readability-function-cognitive-complexity): its loops are all unrolled
    quantize_tensor_kernel(Plan plan, Quantization job, bool power_of_two) {
  using Lines = BlockLines<T>;
  constexpr int kPatchLines = Patch<kFolds>::kColumns;
  constexpr int kPatchDepth = Patch<kFolds>::kRows;
  if constexpr (kFolds > 1) {  // as it is already, but now the compiler knows
    job.layout = {job.layout.columns, /*square=*/false, /*columnwise=*/true};
  }
  const auto patch = QuantizedPatch<kFolds>::template of<T>(plan, job);
  if (patch.first_row >= patch.group.rows || (!job.grouped && plan.is_idle(patch.expert))) return;
  auto* strips = staged_strips<T>();
  patch.template stage<T, /*kGathered=*/false>(strips, patch.is_spare ? 0 : patch.group.rows);

  const QuantizedLayout& layout = job.layout;
  const QuantizedGroup& group = patch.quantized;
  const int first_line = layout.columnwise ? patch.first_column() : patch.first_row;
  const int first_depth = layout.columnwise ? patch.first_row : patch.first_column();
  const int live_lines = layout.lines(group) - first_line;
  const int live_depth = smaller(kPatchDepth, layout.depth(group) - first_depth);

  // Within the patch.
  const int warp_depth = warp_index() * kStripLines / kPatchLines * kBlockSize;
  const auto line = [](int i) { return warp_index() * kStripLines % kPatchLines + Lines::line(i); };
  const Lines lines = layout.columnwise ? Lines::columns_of(strips, warp_index())
                                        : Lines::rows_of(strips[warp_index()]);

  float multipliers[Lines::kLines] = {};
  if constexpr (!std::is_same_v<T, Float8>) {
    float amax[Lines::kLines] = {lines.amax(0), lines.amax(1)};
    if (layout.square) amax[0] = amax[1] = largest_in_thread_block(fmaxf(amax[0], amax[1]));
    const bool stores_scales = !patch.is_spare && warp_depth < live_depth &&
                               (layout.square ? threadIdx.x == 0 : Lines::depth(0) == 0);
#pragma unroll
    for (int i = 0; i < Lines::kLines; ++i) {
      const BlockScale scale = BlockScale::of<T>(amax[i], power_of_two);
      multipliers[i] = scale.multiplier;
      if (stores_scales && line(i) < live_lines) {
        job.scales[layout.scale_index(group, first_line + line(i), first_depth + warp_depth)] =
            scale.stored;
      }
    }
  }

  const auto for_each_vector = [&](auto take) {
#pragma unroll
    for (int i = 0; i < Lines::kLines; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < Lines::kChunks; ++chunk) {
        take(line(i), warp_depth + Lines::depth(chunk), lines.cast(i, chunk, multipliers[i]));
      }
    }
  };
  std::uint8_t* const corner = job.values + layout.value_index(group, first_line, first_depth);
  const std::int64_t stride = layout.depth(group);
  if ((group.first_value | stride) % kVectorBytes == 0) {
    for_each_vector([&](int line, int depth, Vector values) {
      if (line >= live_lines || depth >= live_depth) return;
      *reinterpret_cast<Vector*>(corner + line * stride + depth) = values;
    });
    return;
  }

  // Lines that begin within a vector take another trip through shared memory.
  auto* staged = reinterpret_cast<Vector(*)[kPatchDepth / kVectorBytes + 1]>(strips);
  __syncthreads();
  for_each_vector(
      [&](int line, int depth, Vector values) { staged[line][depth / kVectorBytes] = values; });
  __syncthreads();
  std::uint8_t* target = corner + warp_index() * stride;
#pragma unroll
  for (int above = 0; above < kPatchLines; above += kSlabStrips, target += kSlabStrips * stride) {
    const int own = above + warp_index();
    store_unaligned<kPatchDepth>(target, staged[own], own < live_lines ? live_depth : 0);
  }
}

__global__ void dequantize_kernel(Plan plan, Quantization job) {
  const auto patch = QuantizedPatch<1>::of<float>(plan, job);
  const auto thread = static_cast<int>(threadIdx.x);
  const int column = patch.first_column() + thread % kBlockSize;
  if (column >= patch.group.columns) return;
  const int end_row = smaller(patch.first_row + kBlockSize, patch.group.rows);
  for (int row = patch.first_row + thread / kBlockSize; row < end_row;
       row += kPatchThreads / kBlockSize) {
    *patch.group.at<float>(row, column) =
        patch.is_spare ? 0.0F : job.dequantized(patch.quantized, row, column);
  }
}

template <class T, int kFolds>
void quantize_in_patches(const Call& call, const Quantization& job) {
  if constexpr (std::is_same_v<T, float>) {
    allow_shared_bytes(quantize_tensor_kernel<T, kFolds>, kStagedBytes<T>);
  }
  launch(quantize_tensor_kernel<T, kFolds>,
         {QuantizedPatch<kFolds>::grid(call.plan, job), kPatchThreads, kStagedBytes<T>}, call.queue,
         call.plan, job, call.power_of_two);
}

}  // namespace

void quantize(const Call& call, const Matrix& x, const BlockCopies& copies) {
  const dim3 patches(Patch<1>::most_in_batch(x, call.plan.experts));
  visit_element(call.dtype, [&](auto element) {
    using T = decltype(element);
    visit_gathered<T>(x, [&](auto gathered) {
      launch(quantize_blocks_kernel<T, decltype(gathered)::value>,
             {patches, kPatchThreads, kStagedBytes<T>}, call.queue, call.plan, x, copies,
             call.power_of_two);
    });
  });
}

void quantize(const Call& call, const Quantization& job) {
  const auto launch_for = [&](auto element) {
    using T = decltype(element);
    if (job.layout.columnwise && !job.layout.square) {
      quantize_in_patches<T, 2>(call, job);
    } else {
      quantize_in_patches<T, 1>(call, job);
    }
  };
  if (job.dtype == DType::kFloat8) {
    quantize_in_patches<Float8, 1>(call, job);
  } else {
    visit_any_element(job.dtype, launch_for);
  }
}

void dequantize(const Call& call, const Quantization& job) {
  launch(dequantize_kernel, {QuantizedPatch<1>::grid(call.plan, job), kPatchThreads}, call.queue,
         call.plan, job);
}

}  // namespace moefuse::cuda
