#include <cstddef>
#include <variant>

#include "cuda/dispatch.cuh"
#include "cuda/early_launch.cuh"
#include "cuda/runtime.hpp"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/narrow_kernel.cuh"

namespace moefuse::cuda::sm90 {
namespace {

template <class T, Contiguous kLayout>
void multiply_as(const Call& call, int* next_work, const sm80::RowProduct& product,
                 bool are_settled) {
  const auto& x = std::get<Matrix>(product.x);
  const Weights& w = product.w.weights;
  const ColumnBoxes boxes = sm80::column_boxes(product);
  const narrow::Gemm<T, kLayout> gemm{{x, ExpertWeights<kLayout>(w)},
                                      {{call.plan}, boxes.slabs(), w.parts[0].columns()},
                                      boxes,
                                      {x.amax, w.parts[0].stored.amax},
                                      product.bias,
                                      sm80::RowEpilogues<T>::of(product)};

  constexpr auto kKernel = narrow::gemm_kernel<T, kLayout>;
  constexpr std::size_t kSharedBytes = sizeof(narrow::SharedStorage);
  const int sms = once_per_device(call.queue.device, [&] {
    allow_shared_bytes(kKernel, kSharedBytes);
    int count = 0;
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, call.queue.device),
          "sizing the grid");
    return count;
  });
  // A block fills an SM.
  const int blocks =
      smaller(sms - call.queue.reserved_sms, gemm.schedule.most_work_items(call.rows));
  launch_early<kKernel>({dim3(larger(blocks, 1)), narrow::kThreads, kSharedBytes}, call.queue, gemm,
                        next_work, are_settled);
}

}  // namespace

void multiply_narrow(const Call& call, int* next_work, const sm80::RowProduct& product,
                     bool are_settled) {
  visit_element(call.dtype, [&](auto element) {
    using T = decltype(element);
    product.w.weights.parts[0].transposed
        ? multiply_as<T, Contiguous::kOutput>(call, next_work, product, are_settled)
        : multiply_as<T, Contiguous::kDepth>(call, next_work, product, are_settled);
  });
}

}  // namespace moefuse::cuda::sm90
