#include "cuda/dispatch.cuh"
#include "cuda/sm90/bulk_epilogues.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

void linear_activation(const Call& call, int* next_work, const Matrix& x, const Weights& w,
                       const Bias& bias, const ScaledActivation& activation, const Matrix& z,
                       const Matrix& h) {
  visit_activation(call.dtype, activation, [&](auto function) {
    using Function = decltype(function);
    const ColumnBoxes boxes = boxes_of_z(w.rows(), activation);
    multiply_rows<typename Function::Element>(
        call, next_work, x, w, boxes, bias,
        BulkActivationEpilogue<Function>({function, boxes, activation.probs, z, h}, w.columns()),
        z);
  });
}

}  // namespace moefuse::cuda::sm90
