// Its GEMMs read quantized operands as Blackwell's do: MXFP8 or NVFP4 with swizzled scales, and
// weights through tables of pointers. FP8 blocks are first made MXFP8 by a broadcast.
#pragma once

#include <cstddef>
#include <memory>

#include "core/arena.hpp"
#include "core/views.hpp"
#include "cuda/gpu_backend.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm80/gemms.hpp"
#include "layers/backend.hpp"

namespace moefuse::cuda::sm80 {

class PortableBackend : public GpuBackend {
 public:
  using GpuBackend::GpuBackend;

  void take_fp8_scratch(Arena& arena, int output_blocks, int input_blocks) override;
  [[nodiscard]] bool quantizes_in_gemms() const override { return false; }
  [[nodiscard]] bool reads_microscaled_weights() const override { return true; }
  [[nodiscard]] const char* configuration(const Weights& w) const override;

  void linear(const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y) override;
  void linear_activation(const Matrix& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const Matrix& h) override;
  void linear_activation_backward(const Matrix& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const ActivationGradients& gradients) override;
  void sum_outer_products(const Matrix& dy, const Matrix& x, const WeightGradient& dw) override;
  void sum_outer_products(const RowsInRuns& dy, const RowsInRuns& x,
                          const WeightGradient& dw) override;

  void linear(const Blocks& x, const Weights& w, const Bias& bias, const Matrix& y) override;
  void linear_activation(const Blocks& x, const Weights& w, const Bias& bias,
                         const ScaledActivation& activation, const Matrix& z,
                         const QuantizedActivation& h) override;
  void linear_activation_backward(const Blocks& dy, const Weights& w,
                                  const ScaledActivation& activation, const Matrix& z,
                                  const QuantizedActivationGradients& gradients) override;
  void sum_outer_products(const Blocks& dy, const Blocks& x, const WeightGradient& dw) override;

 protected:
  // For each expert. It goes by shapes, as the counts may be on the GPU.
  [[nodiscard]] bool has_rows_within(int mean) const;

  // In a product of the batch's rows and these weights.
  [[nodiscard]] virtual bool takes_narrow_tiles(const Weights& /*w*/) const {
    return has_rows_within(kNarrowLines);
  }

  virtual void multiply_narrow(const RowProduct& product);

  // 16-bit weights, with their addresses where the GEMMs want them.
  [[nodiscard]] virtual Weights located(const Weights& weights) const { return on_device(weights); }

 private:
  template <class Rows, class Result>
  void multiply(const Rows& x, const Weights& w, const Bias& bias, const Result& result);

  void complete(const ToMatrix& result, int columns);
  void complete(const ToActivation& result, int columns);
  void complete(const ToActivationGradients& result, int columns);

  // These take the room for what they broadcast from `unused`.
  static Matrix as_operand(const Matrix& x, ScaleAtom*& /*unused*/) { return x; }
  BroadcastBlocks as_operand(const Blocks& x, ScaleAtom*& unused);
  PackedWeights as_operand(Weights w, ScaleAtom*& unused);
  void broadcast_scales(Weights& w, ScaleAtom*& unused);

  ScaleAtom* atoms_ = nullptr;
  std::size_t atom_count_ = 0;
};

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, const Queue& queue);

}  // namespace moefuse::cuda::sm80
