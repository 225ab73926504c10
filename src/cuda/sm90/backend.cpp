#include "cuda/sm90/backend.hpp"

#include "cuda/sm80/backend.hpp"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/weight_locator.hpp"

namespace moefuse::cuda::sm90 {
namespace {

// Up to these mean rows for each expert, narrow tiles are no slower. Hopper's own kernel reads
// weights faster, but few live experts make too few of its tiles, and it needs MXFP8 and
// NVFP4 expanded first. FP8 blocks stay with it, as it sums them differently.
constexpr double kFewRows = 0.25;
constexpr double kFewRowsOfCodes = 80;

// It leaves to the portable kernels only what takes narrow tiles.
class HopperBackend final : public sm80::PortableBackend {
 public:
  using PortableBackend::PortableBackend;

  void take_fp8_scratch(Arena& /*arena*/, int /*output_blocks*/, int /*input_blocks*/) override {}
  [[nodiscard]] bool quantizes_in_gemms() const override { return true; }
  [[nodiscard]] bool reads_microscaled_weights() const override {
    return has_rows_within(kFewRowsOfCodes);
  }

  [[nodiscard]] const char* configuration(const Weights& w) const override {
    if (batch().recipe.kind == Recipe::kFp8Blocks) {
      return "sm90, whole tiles: as always for FP8 blocks";
    }
    return takes_narrow_tiles(w) ? PortableBackend::configuration(w)
                                 : "sm90, whole tiles: there are too many rows for narrow ones";
  }

  void linear(const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y) override {
    takes_narrow_tiles(w) ? PortableBackend::linear(x, w, bias, y)
                          : sm90::linear(call(), next_counter(), x, located(w), bias, y);
  }

  void linear_activation(const Matrix& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const Matrix& h) override {
    takes_narrow_tiles(w)
        ? PortableBackend::linear_activation(x, w, bias, activation, z, h)
        : sm90::linear_activation(call(), next_counter(), x, located(w), bias, activation, z, h);
  }

  void linear_activation_backward(const Matrix& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const ActivationGradients& gradients) override {
    if (takes_narrow_tiles(w)) {
      PortableBackend::linear_activation_backward(dy, w, activation, z, gradients);
      return;
    }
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

 protected:
  [[nodiscard]] bool takes_narrow_tiles(const Weights& w) const override {
    const auto& codes = w.microscales[0];
    return has_rows_within(codes && !codes.across ? kFewRowsOfCodes : kFewRows);
  }

 private:
  // With its addresses where a WeightLocator wants them.
  [[nodiscard]] Weights located(const Weights& weights) const {
    const bool is_carried = call().plan.experts <= WeightLocator::kMostCarriedAddresses;
    return is_carried ? weights : on_device(weights);
  }
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, const Queue& queue) {
  return std::make_unique<HopperBackend>(batch, arena, queue);
}

}  // namespace moefuse::cuda::sm90
