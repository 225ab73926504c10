// To MXFP8 and NVFP4. One read of a patch gives both of its copies, in both forms.
#include "cuda/microscale.hpp"

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/block_lines.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/microcodes.cuh"
#include "cuda/microscaled_lines.cuh"
#include "cuda/microscaled_patch.cuh"
#include "cuda/patch.cuh"
#include "cuda/patch_hadamard.cuh"
#include "cuda/vector.cuh"

namespace moefuse::cuda {
namespace {

// Magnitudes compare as integers, and their largest does not depend on who comes first.
template <int kSlot>
__device__ void raise_amax(const MicroscaledCopy& copy, int expert, float own) {
  if (!copy) return;
  const float largest = largest_in_thread_block<kSlot>(own);
  if (threadIdx.x != 0) return;
  atomicMax(reinterpret_cast<std::uint32_t*>(copy.stored.amax + expert), __float_as_uint(largest));
}

// It runs backwards. So it begins with what the last kernel left in L2, and leaves there what the
// next one begins with.
template <class T, bool kGathered>
__global__ void __launch_bounds__(kPatchThreads, kResidentPatches<T>)
    measure_kernel(Plan plan, const __grid_constant__ Microscaling job) {
  const uint3 block{gridDim.x - 1 - blockIdx.x, gridDim.y - 1 - blockIdx.y, 0};
  const auto patch = MicroscaledPatch::of<T>(plan, job.tensor, job.grouped, block);
  if (patch.is_spare) return;
  auto* strips = staged_strips<T>();
  patch.template stage<T, kGathered, true>(strips, patch.group.rows);

  const auto& [rowwise, columnwise] = job.copies;
  float plain = 0.0F;
  if (rowwise || !columnwise.hadamard) {
    const auto lines = BlockLines<T>::rows_of(strips[warp_index()]);
    plain = fmaxf(lines.amax(0), lines.amax(1));
  }
  raise_amax<0>(rowwise, patch.expert, plain);
  raise_amax<1>(columnwise, patch.expert,
                columnwise.hadamard ? PatchHadamard<T>::largest_magnitude(strips) : plain);
}

// One copy of a patch of T. It may overwrite `scratch`.
template <class T, class Format, bool kColumnwise>
struct PatchCopy {
  static constexpr bool kIsAcross = kColumnwise && std::is_same_v<Format, Mxfp8>;

  const MicroscaledPatch& patch;
  const MicroscaledCopy& copy;
  const CopyRule<Format>& rule;
  StripBuffer* scratch;
  // Found once for all patches. Even if absent it names the format, which so stays a constant.
  // NOLINTBEGIN(readability-redundant-parentheses): nvcc would end the declaration at the comma
  MicroscaledMatrix stored = copy.stored
                                 ? (patch.in<Format, kColumnwise>(copy.stored, /*swizzled=*/false))
                                 : MicroscaledMatrix{Format::kFormat, kIsAcross};
  // NOLINTEND(readability-redundant-parentheses)

  template <class Value>
  __device__ __forceinline__ void make_from(const BlockLines<Value>& values) const {
    const ScaledLines<Format, Value> lines(values, copy, rule, patch.lines_of_warp(kColumnwise));
    if (copy.stored) store(lines);
    if constexpr (sizeof(T) == 2) {
      if (!copy.expanded) return;
      patch.store_expanded<T, kColumnwise>(scratch, copy.expanded, [&](int i, int chunk) {
        return lines.template expanded<T>(i, chunk);
      });
    }
  }

  template <class Lines>
  __device__ __forceinline__ void store(const Lines& lines) const {
    if constexpr (kIsAcross) {
      lines.store_scales_across(stored);
      const StripBuffer& rows = MicroscaledPatch::as_rows<true>(scratch, [&](int i, int chunk) {
        const auto [first, second] = lines.codes(i, chunk);
        return VectorPair{first.widened(), second.widened()};
      });
      using Walk = MicroscaledPatch::Walk;
      patch.for_each_vector(stored.depth, [&](int pass, int row, int column) {
        *reinterpret_cast<Codes<Mxfp8>*>(in_global(stored.value_at(column, row))) =
            Codes<Mxfp8>::narrowed(Walk::read(rows, pass, Walk::vector()));
      });
    } else {
      lines.store(stored);
    }
  }
};

// The tensor, cut off after that many patches in each row of them.
__host__ __device__ ExpertMatrices first_patches(ExpertMatrices tensor, int count) {
  tensor.stored.columns = count * kBlockSize;
  return tensor;
}

// What its registers allow. Float16 has the Hadamard transform's BF16 as a second type to round.
template <class T, class Format>
constexpr int kResidentBlocks = smaller(
    kResidentPatches<T>, (std::is_same_v<T, Float16> && std::is_same_v<Format, Nvfp4>) ? 2 : 3);

// A thread block takes every `stride`-th patch of a row of them. That spreads the cost of finding
// its expert, and the next patch loads as soon as this one is in registers.
//
// Results leave through a second buffer. An FP32 patch has the room of both, and is the only one.
template <class T, class Format, bool kGathered>
__global__ void __launch_bounds__(kPatchThreads, (kResidentBlocks<T, Format>))
    microscale_kernel(Plan plan, const __grid_constant__ Microscaling job, int stride) {
  auto patch = MicroscaledPatch::of<T>(plan, first_patches(job.tensor, stride), job.grouped);
  if (patch.is_spare) return;
  patch.group.columns = job.tensor.stored.columns;
  auto* strips = staged_strips<T>();
  StripBuffer* scratch = staged_strips<BFloat16>() + (sizeof(T) == 2 ? kSlabStrips : 0);
  patch.template start_staging<T, kGathered, true>(strips, patch.group.rows);

  __shared__ CopyRule<Format> rules[2];
  constexpr int kCopyThreads = kPatchThreads / 2;
  if (const unsigned own = threadIdx.x / kCopyThreads; job.copies[own]) {
    const MicroscaledCopy& copy = job.copies[own];
    const auto thread = static_cast<int>(threadIdx.x % kCopyThreads);
    rules[own].fill(job, copy, patch.expert, thread);
  }

  const MicroscaledCopy& rowwise = job.copies[Microscaling::kRowwise];
  const MicroscaledCopy& columnwise = job.copies[Microscaling::kColumnwise];
  const PatchCopy<T, Format, false> rows{patch, rowwise, rules[Microscaling::kRowwise], scratch};
  const PatchCopy<T, Format, true> columns{patch, columnwise, rules[Microscaling::kColumnwise],
                                           scratch};
  const auto make = [&](const auto& copy, const auto& lines, bool is_last) {
    MicroscaledPatch next = patch;
    next.across += stride;
    if (is_last && next.first_column() < next.group.columns) {
      __syncthreads();
      next.start_staging<T, kGathered, true>(strips, next.group.rows);
    }
    copy.make_from(lines);
  };
#pragma unroll 1
  for (; patch.first_column() < patch.group.columns; patch.across += stride) {
    // It stays as it is. But addresses that follow from it, if kept between patches, would spill.
    patch.first_row = from_lane(patch.first_row, 0);
    MicroscaledPatch::finish_staging();
    if (rowwise) make(rows, BlockLines<T>::rows_of(strips[warp_index()]), !columnwise);
    if (!columnwise) continue;
    const bool hadamard = std::is_same_v<Format, Nvfp4> && columnwise.hadamard;
    const auto plain = [&] { return BlockLines<T>::columns_of(strips, warp_index()); };
    if constexpr (std::is_same_v<T, BFloat16>) {  // which is the transform's type: half the code
      make(columns, hadamard ? PatchHadamard<T>::columns(strips) : plain(), true);
    } else {
      hadamard ? make(columns, PatchHadamard<T>::columns(strips), true)
               : make(columns, plain(), true);
    }
  }
}

// Bytes `begin` to `end`, by the whole grid.
__device__ void clear_bytes(const ExpertMatrices& array, std::int64_t begin, std::int64_t end) {
  constexpr std::int64_t kStep = sizeof(uint2);
  const std::int64_t threads = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t word = begin / kStep + std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       word < end / kStep; word += threads) {
    array.stored.at<uint2>(0)[word] = {};
  }
}

__global__ void clear_spare_kernel(Plan plan, MicroscaledTensor tensor, RowTotals room) {
  const RowTotals& live = plan.starts[plan.experts];
  clear_bytes(tensor.values, tensor.value_bytes(live), tensor.value_bytes(room));
  clear_bytes(tensor.scales, tensor.scale_bytes(live), tensor.scale_bytes(room));
}

// For microscale_kernel: as many patches for each thread block as leave the GPU several waves of
// them.
int patch_stride(const Call& call, const Microscaling& job) {
  constexpr int kLeastBlocks = 1024;
  constexpr int kMostPatches = 4;
  const dim3 grid = MicroscaledPatch::grid(call.plan, job.tensor, job.grouped);
  const std::int64_t each = std::int64_t{grid.x} * grid.y / kLeastBlocks;
  // All else is bound by memory, which is faster if neighbouring patches run together.
  const bool is_laborious =
      job.format == Microformat::kNvfp4 && !job.copies[0].square && !job.copies[1].square;
  const int most = is_laborious && job.dtype != DType::kFloat32 ? kMostPatches : 1;
  return ceil_div(blocks_in(job.tensor.stored.columns),
                  static_cast<int>(std::clamp<std::int64_t>(each, 1, most)));
}

}  // namespace

void measure(const Call& call, const Microscaling& job) {
  const dim3 grid = MicroscaledPatch::grid(call.plan, job.tensor, job.grouped);
  visit_any_element(job.dtype, [&](auto element) {
    using T = decltype(element);
    visit_gathered<T>(job.tensor.stored, [&](auto gathered) {
      const auto kernel = measure_kernel<T, decltype(gathered)::value>;
      if constexpr (sizeof(T) == 4) allow_shared_bytes(kernel, kStagedBytes<T>);
      launch(kernel, {grid, kPatchThreads, kStagedBytes<T>}, call.queue, call.plan, job);
    });
  });
}

void quantize(const Call& call, const Microscaling& job) {
  constexpr std::size_t kSharedBytes = 2 * kStagedBytes<BFloat16>;
  static_assert(kStagedBytes<float> <= kSharedBytes);
  const int stride = patch_stride(call, job);
  const dim3 grid =
      MicroscaledPatch::grid(call.plan, first_patches(job.tensor, stride), job.grouped);
  visit_any_element(job.dtype, [&](auto element) {
    using T = decltype(element);
    visit_format(job.format, [&](auto format) {
      using Format = decltype(format);
      visit_gathered<T>(job.tensor.stored, [&](auto gathered) {
        const auto kernel = microscale_kernel<T, Format, decltype(gathered)::value>;
        allow_shared_bytes(kernel, kSharedBytes);
        launch(kernel, {grid, kPatchThreads, kSharedBytes}, call.queue, call.plan, job, stride);
      });
    });
  });
}

void clear_spare(const Call& call, const MicroscaledTensor& tensor) {
  constexpr int kBlocks = 512;  // fills a GPU, and costs little when nothing is spare
  launch(clear_spare_kernel, {kBlocks, kPatchThreads}, call.queue, call.plan, tensor,
         RowTotals::most(call.rows, call.plan.experts));
}

}  // namespace moefuse::cuda
