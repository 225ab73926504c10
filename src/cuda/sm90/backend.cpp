#include "cuda/sm90/backend.hpp"

#include "cuda/gpu_backend.hpp"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/weight_locator.hpp"

namespace moefuse::cuda::sm90 {
namespace {

class HopperBackend final : public GpuBackend {
 public:
  using GpuBackend::GpuBackend;

  void linear(const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y) override {
    sm90::linear(call(), next_counter(), x, located(w), bias, y);
  }

  void linear_activation(const Matrix& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const Matrix& h) override {
    sm90::linear_activation(call(), next_counter(), x, located(w), bias, activation, z, h);
  }

  void linear_activation_backward(const Matrix& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const ActivationGradients& gradients) override {
    sm90::linear_activation_backward(call(), next_counter(), dy, located(w), activation, z,
                                     gradients);
    finish_dprobs(gradients, w.rows());
  }

  void sum_outer_products(const Matrix& dy, const Matrix& x, const WeightGradient& dw) override {
    sm90::sum_outer_products(call(), next_counter(), dy, x, on_device(dw), /*in_runs=*/false);
  }

  void sum_outer_products(const RowsInRuns& dy, const RowsInRuns& x,
                          const WeightGradient& dw) override {
    sm90::sum_outer_products(call(), next_counter(), dy, x, on_device(dw), /*in_runs=*/true);
  }

  void linear(const Blocks& x, const Weights& w, const Bias& bias, const Matrix& y) override {
    sm90::linear(call(), next_counter(), x, located(w), bias, y);
  }

  void linear_activation(const Blocks& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const QuantizedActivation& h) override {
    sm90::linear_activation(call(), next_counter(), x, located(w), bias, activation, z, h.rowwise);
  }

  void linear_activation_backward(const Blocks& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const QuantizedActivationGradients& gradients) override {
    sm90::linear_activation_backward(call(), next_counter(), dy, located(w), activation, z,
                                     gradients);
    finish_dprobs(gradients, w.rows());
  }

  void sum_outer_products(const Blocks& dy, const Blocks& x, const WeightGradient& dw) override {
    sm90::sum_outer_products(call(), next_counter(), dy, x, on_device(dw));
  }

 private:
  // With its addresses where a WeightLocator wants them.
  [[nodiscard]] Weights located(const Weights& weights) const {
    const bool is_carried = call().plan.experts <= WeightLocator::kMostCarriedAddresses;
    return is_carried ? weights : on_device(weights);
  }
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, cudaStream_t stream) {
  return std::make_unique<HopperBackend>(batch, arena, stream);
}

}  // namespace moefuse::cuda::sm90
