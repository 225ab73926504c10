#include "cuda/dispatch.cuh"
#include "cuda/quantizing_epilogues.cuh"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/launch.cuh"

namespace moefuse::cuda::sm90 {

void linear_activation(const Call& call, int* next_work, const Blocks& x, const Weights& w,
                       const Bias& bias, const ScaledActivation& activation, const Matrix& z,
                       const Blocks& h_rowwise) {
  visit_activation(call.dtype, activation, [&](auto function) {
    using Function = decltype(function);
    const ColumnBoxes boxes = boxes_of_z(w.rows(), activation);
    const QuantizingActivationEpilogue<Function> epilogue{
        {function, boxes, activation.probs, z, {}}, h_rowwise, call.power_of_two};
    multiply_rows<typename Function::Element>(call, next_work, x, w, boxes, bias, epilogue, z);
  });
}

}  // namespace moefuse::cuda::sm90
