// From the stored form of MXFP8 and NVFP4.
#include <cstdint>
#include <type_traits>

#include "cuda/dispatch.cuh"
#include "cuda/microcodes.cuh"
#include "cuda/microscale.hpp"
#include "cuda/microscaled_lines.cuh"
#include "cuda/microscaled_patch.cuh"
#include "cuda/patch.cuh"
#include "cuda/vector.cuh"
#include "numerics/dequantize.hpp"

namespace moefuse::cuda {
namespace {

using Walk = MicroscaledPatch::Walk;

// All loads come before the first store, which might alias them.
template <class T, class Format>
__device__ __forceinline__ void expand_rows(const MicroscaledPatch& patch, const Expansion& job) {
  const MicroscaledMatrix source = patch.in<Format, false>(job.source, /*swizzled=*/true);
  Codes<Format> codes[Walk::kPasses] = {};
  std::uint32_t scales[Walk::kPasses] = {};
  patch.for_each_vector(source.lines, [&](int pass, int row, int column) {
    codes[pass] = *reinterpret_cast<const Codes<Format>*>(source.value_at(row, column));
    scales[pass] = source.scale_at(row, column);
  });
  patch.store_strip(patch.in<T>(job.target, false),
                    [&](int pass) { return codes[pass].template expand<T>(scales[pass]); });
}

// A strip lies within one block of each column.
template <class T>
__device__ __forceinline__ void expand_across(const MicroscaledPatch& patch, const Expansion& job) {
  const MicroscaledMatrix source = patch.in<Mxfp8, true>(job.source, job.source.swizzled);
  Codes<Mxfp8> codes[Walk::kPasses] = {};
  Floats scales{};
  patch.for_each_vector(source.depth, [&](int pass, int row, int column) {
    codes[pass] = *reinterpret_cast<const Codes<Mxfp8>*>(source.value_at(column, row));
    if (pass > 0) return;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      scales[i] = static_cast<float>(PowerOfTwo{source.scale_at(column + i, row)});
    }
  });
  const Vector packed = pack<BFloat16>(scales);
  patch.store_strip(patch.in<T>(job.target, true),
                    [&](int pass) { return codes[pass].expand<T>(packed); });
}

template <class T>
__device__ __forceinline__ void expand_transposed(const MicroscaledPatch& patch,
                                                  const Expansion& job) {
  __shared__ SlabBuffer strips;
  const MicroscaledMatrix source = patch.in<Nvfp4, true>(job.source, /*swizzled=*/false);
  RunCodes<Nvfp4> codes[LinesShape::kLines][LinesShape::kChunks];
  std::uint32_t scales[LinesShape::kLines][LinesShape::kChunks];
  LinesShape::for_each_chunk([&](int i, int chunk) {
    const auto [line, depth] = patch.lines_of_warp(true).of_run(i, chunk);
    const bool exists = line < source.lines && depth < source.depth;
    codes[i][chunk] = load_read_only_if<RunCodes<Nvfp4>>(exists, source.value_at(line, depth));
    scales[i][chunk] = load_read_only_if<std::uint32_t, 1>(exists, &source.scale_at(line, depth));
  });
  patch.store_expanded<T, true>(strips, job.target, [&](int i, int chunk) {
    return codes[i][chunk].expand<T>(scales[i][chunk]);
  });
}

template <class T, class Format, bool kColumnwise>
__global__ void __launch_bounds__(kPatchThreads)
    expand_kernel(Plan plan, const __grid_constant__ Expansion job) {
  const auto patch = MicroscaledPatch::of<T>(plan, job.target, job.source.grouped);
  if (patch.is_spare) return;
  if constexpr (!kColumnwise) {
    expand_rows<T, Format>(patch, job);
  } else if constexpr (std::is_same_v<Format, Mxfp8>) {
    expand_across<T>(patch, job);
  } else {
    expand_transposed<T>(patch, job);
  }
}

__global__ void dequantize_runs_kernel(Plan plan, Expansion job, bool undo_hadamard) {
  const auto patch = MicroscaledPatch::of<float>(plan, job.target, job.source.grouped);
  const bool columnwise = job.source.columnwise;
  MicroscaledMatrix source = patch.in(job.source);
  if (patch.is_spare) source.depth = 0;
  const float* amax =
      patch.is_spare || job.source.amax == nullptr ? nullptr : job.source.amax + patch.expert;
  for (auto run = static_cast<int>(threadIdx.x); run < kBlockSize * kBlockSize / kRunValues;
       run += kPatchThreads) {
    const int line = run % kBlockSize + (columnwise ? patch.first_column() : patch.first_row);
    const int depth =
        run / kBlockSize * kRunValues + (columnwise ? patch.first_row : patch.first_column());
    dequantize_run(source, amax, undo_hadamard, line, depth, columnwise, patch.group);
  }
}

}  // namespace

void expand(const Call& call, const Expansion& job) {
  const LaunchShape shape{MicroscaledPatch::grid(call.plan, job.target, job.source.grouped),
                          kPatchThreads};
  visit_element(call.dtype, [&](auto element) {
    visit_format(job.source.format, [&](auto format) {
      using T = decltype(element);
      using Format = decltype(format);
      launch(
          job.source.columnwise ? expand_kernel<T, Format, true> : expand_kernel<T, Format, false>,
          shape, call.queue, call.plan, job);
    });
  });
}

void dequantize(const Call& call, const Expansion& job, bool undo_hadamard) {
  const dim3 grid = MicroscaledPatch::grid(call.plan, job.target, job.source.grouped, true);
  launch(dequantize_runs_kernel, {grid, kPatchThreads}, call.queue, call.plan, job, undo_hadamard);
}

}  // namespace moefuse::cuda
