#include "cuda/sm90/backend.hpp"

#include <utility>

#include "cuda/sm80/backend.hpp"
#include "cuda/sm90/gemms.hpp"
#include "cuda/sm90/weight_locator.hpp"

namespace moefuse::cuda::sm90 {
namespace {

// Up to these mean rows for each expert, narrow tiles are faster. Whole ones would need MXFP8 and
// NVFP4 expanded first. FP8 blocks always take those, as they sum them differently.
constexpr int kFewRows = 16;
constexpr int kFewRowsOfCodes = 80;

// Whether a GEMM could read them as they are, in MXFP8 or NVFP4.
bool are_codes(const Weights& w) { return w.microscales[0] && !w.microscales[0].across; }

// Narrow tiles take the portable back end's steps, and for codes also its kernel.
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
    if (!takes_narrow_tiles(w)) return "sm90, whole tiles: there are too many rows for narrow ones";
    return are_codes(w) ? PortableBackend::configuration(w)
                        : "sm90, narrow tiles: with so few rows for each expert, the time is that "
                          "of reading the weights";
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
    return has_rows_within(are_codes(w) ? kFewRowsOfCodes : kFewRows);
  }

  void multiply_narrow(const sm80::RowProduct& product) override {
    const Weights& w = product.w.weights;
    if (are_codes(w)) {
      PortableBackend::multiply_narrow(product);
      return;
    }
    // A recipe's weights, and a long table of addresses, come from the kernel just before.
    const bool are_given = !batch().recipe && (carries_addresses() || !has_table(w));
    sm90::multiply_narrow(call(), next_counter(), product,
                          std::exchange(has_streamed_, true) && are_given);
  }

  [[nodiscard]] Weights located(const Weights& weights) const override {
    return carries_addresses() ? weights : on_device(weights);
  }

 private:
  static bool has_table(const Weights& w) {
    return w.parts[0].table != nullptr || w.parts[1].table != nullptr;
  }

  [[nodiscard]] bool carries_addresses() const {
    return call().plan.experts <= WeightLocator::kMostCarriedAddresses;
  }

  bool has_streamed_ = false;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, const Queue& queue) {
  return std::make_unique<HopperBackend>(batch, arena, queue);
}

}  // namespace moefuse::cuda::sm90
