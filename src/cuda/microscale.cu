// To MXFP8 and NVFP4. One read of a patch gives both of its copies, in both forms.
#include "cuda/microscale.hpp"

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
template <class T>
__global__ void __launch_bounds__(kPatchThreads, kResidentPatches<T>)
    measure_kernel(Plan plan, const __grid_constant__ Microscaling job) {
  const uint3 block{gridDim.x - 1 - blockIdx.x, gridDim.y - 1 - blockIdx.y, 0};
  const auto patch = MicroscaledPatch::of<T>(plan, job.tensor, job.grouped, block);
  if (patch.is_spare) return;
  auto* strips = staged_strips<T>();
  patch.template stage<T, true>(strips, patch.group.rows);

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
  const MicroscaledPatch& patch;
  const MicroscaledCopy& copy;
  const CopyRule<Format>& rule;
  StripBuffer* scratch;

  template <class Value>
  __device__ __forceinline__ void make_from(const BlockLines<Value>& values) const {
    const ScaledLines<Format, Value> lines(values, copy, rule, patch.lines_of_warp(kColumnwise));
    if (copy.stored) store(lines, patch.in<Format, kColumnwise>(copy.stored));
    if constexpr (sizeof(T) == 2) {
      if (!copy.expanded) return;
      patch.store_expanded<T, kColumnwise>(scratch, copy.expanded, [&](int i, int chunk) {
        return lines.template expanded<T>(i, chunk);
      });
    }
  }

  template <class Lines>
  __device__ __forceinline__ void store(const Lines& lines, MicroscaledMatrix matrix) const {
    matrix.swizzled = false;  // as it is already, but now the compiler knows
    if constexpr (kColumnwise && std::is_same_v<Format, Mxfp8>) {
      lines.store_scales_across(matrix);
      const StripBuffer& rows = MicroscaledPatch::as_rows<true>(scratch, [&](int i, int chunk) {
        const auto [first, second] = lines.codes(i, chunk);
        return VectorPair{first.widened(), second.widened()};
      });
      using Walk = MicroscaledPatch::Walk;
      patch.for_each_vector(matrix.depth, [&](int pass, int row, int column) {
        *reinterpret_cast<Codes<Mxfp8>*>(matrix.value_at(column, row)) =
            Codes<Mxfp8>::narrowed(Walk::read(rows, pass, Walk::vector()));
      });
    } else {
      lines.store(matrix);
    }
  }
};

// Then the rows go out through a second buffer, as the columns still need the first.
__host__ __device__ bool needs_two_buffers(const Microscaling& job) {
  return job.copies[Microscaling::kRowwise].expanded && job.copies[Microscaling::kColumnwise];
}

template <class T, class Format>
__global__ void __launch_bounds__(kPatchThreads, smaller(kResidentPatches<T>, 3))
    microscale_kernel(Plan plan, const __grid_constant__ Microscaling job) {
  const auto patch = MicroscaledPatch::of<T>(plan, job.tensor, job.grouped);
  if (patch.is_spare) return;
  auto* strips = staged_strips<T>();
  patch.template start_staging<T, true>(strips, patch.group.rows);
  __shared__ CopyRule<Format> rules[2];
  constexpr int kRuleThreads = kPatchThreads / 2;
  if (const unsigned own = threadIdx.x / kRuleThreads; job.copies[own]) {
    rules[own].fill(job, job.copies[own], patch.expert,
                    static_cast<int>(threadIdx.x % kRuleThreads));
  }
  MicroscaledPatch::finish_staging();

  const auto& [rowwise, columnwise] = job.copies;
  StripBuffer* scratch = staged_strips<BFloat16>();
  if (rowwise) {
    PatchCopy<T, Format, false>{patch, rowwise, rules[Microscaling::kRowwise],
                                needs_two_buffers(job) ? scratch + kSlabStrips : scratch}
        .make_from(BlockLines<T>::rows_of(strips[warp_index()]));
  }
  if (!columnwise) return;
  const PatchCopy<T, Format, true> copy{patch, columnwise, rules[Microscaling::kColumnwise],
                                        scratch};
  const bool hadamard = std::is_same_v<Format, Nvfp4> && columnwise.hadamard;
  const auto plain = [&] { return BlockLines<T>::columns_of(strips, warp_index()); };
  if constexpr (std::is_same_v<T, BFloat16>) {  // which is the transform's type: half the code
    copy.make_from(hadamard ? PatchHadamard<T>::columns(strips) : plain());
  } else {
    hadamard ? copy.make_from(PatchHadamard<T>::columns(strips)) : copy.make_from(plain());
  }
}

__global__ void clear_spare_values_kernel(Plan plan, MicroscaledTensor tensor, std::int64_t bytes) {
  auto* const words = tensor.values.stored.at<uint2>(0);
  const std::int64_t threads = std::int64_t{gridDim.x} * blockDim.x;
  const std::int64_t first = tensor.value_bytes(plan.starts[plan.experts]) / sizeof(uint2);
  for (std::int64_t word = first + blockIdx.x * blockDim.x + threadIdx.x;
       word < bytes / std::int64_t{sizeof(uint2)}; word += threads) {
    words[word] = {};
  }
}

template <class T>
void launch_on_patches(void (*kernel)(Plan, Microscaling), const Call& call,
                       const Microscaling& job, int buffers = 1) {
  // What is allowed must not depend on the job, or one thread's call could lower another's.
  allow_shared_bytes(kernel, 2 * kStagedBytes<BFloat16>);
  static_assert(kStagedBytes<float> <= 2 * kStagedBytes<BFloat16>);
  const dim3 grid = MicroscaledPatch::grid(call.plan, job.tensor, job.grouped);
  launch(kernel, {grid, kPatchThreads, buffers * kStagedBytes<T>}, call.queue, call.plan, job);
}

}  // namespace

void measure(const Call& call, const Microscaling& job) {
  visit_any_element(job.dtype, [&](auto element) {
    using T = decltype(element);
    launch_on_patches<T>(measure_kernel<T>, call, job);
  });
}

void quantize(const Call& call, const Microscaling& job) {
  visit_any_element(job.dtype, [&](auto element) {
    visit_format(job.format, [&](auto format) {
      using T = decltype(element);
      launch_on_patches<T>(microscale_kernel<T, decltype(format)>, call, job,
                           needs_two_buffers(job) ? 2 : 1);
    });
  });
}

void clear_spare_values(const Call& call, const MicroscaledTensor& tensor, std::int64_t bytes) {
  constexpr int kBlocks = 512;  // fills a GPU, and costs little when nothing is spare
  launch(clear_spare_values_kernel, {kBlocks, kPatchThreads}, call.queue, call.plan, tensor, bytes);
}

}  // namespace moefuse::cuda
