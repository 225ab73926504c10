#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/arena.hpp"
#include "core/blocks.hpp"
#include "core/views.hpp"
#include "layers/exchange.hpp"
#include "layers/microscaling_jobs.hpp"
#include "layers/routing.hpp"
#include "numerics/activations.hpp"
#include "numerics/broadcast.hpp"
#include "numerics/fp8.hpp"
#include "numerics/quantized_layout.hpp"

namespace moefuse {

// h = probs * f(z), row by row.
struct ScaledActivation {
  ActivationFunction function;
  GateLayout layout{};
  RowScalars probs;
};

// What the activation's backward step produces. Each may be absent.
struct ActivationGradients {
  Matrix dz;  // like z
  Matrix h;   // [rows, F], recomputed for the weight gradient of FC2
  RowScalars dprobs;
  float* dprobs_parts = nullptr;  // from Backend::take_row_sum_parts, wherever dprobs is present
};

// Under the FP8 recipe the GEMMs that follow want blocks. A back end that quantizes_in_gemms() is
// asked for h only as those, and any other only for matrices.

struct QuantizedActivation {
  Matrix matrix;
  Blocks rowwise;
};

struct QuantizedActivationGradients : ActivationGradients {
  BlockCopies dz_blocks;
  int dz_parts = 1;  // 2 if gate and up each begin a block, as their weights do
  Blocks h_columnwise;
};

// A tensor and its quantized form. The tensor is a stack of matrices, none transposed. Or it is
// `grouped`: one matrix, whose groups are the batch's experts, and whose spare rows count as zeros.
struct Quantization {
  ExpertMatrices tensor;
  DType dtype = DType::kFloat32;  // kFloat8 is only laid out anew, and has no scales written
  bool grouped = false;
  QuantizedLayout layout{};
  std::uint8_t* values = nullptr;
  float* scales = nullptr;

  [[nodiscard]] MOEFUSE_HOST_DEVICE float dequantized(const QuantizedGroup& group, int row,
                                                      int column) const {
    const int line = layout.columnwise ? column : row;
    const int depth = layout.columnwise ? row : column;
    return static_cast<float>(bit_cast<Float8>(values[layout.value_index(group, line, depth)])) *
           scales[layout.scale_index(group, line, depth)];
  }
};

// The steps that layers are made of, for one Batch on one device. Below, e is the expert of row r.
// Sums are FP32, in an order that depends on the shapes and counts alone, and a product is rounded
// to the compute type once, bias included. No step reads a spare row. Only the two sums over an
// expert's rows are called for an empty batch. An x or dy may be gathered, but not both in one
// step. In a batch with experts, the quantizers leave out the weights of those that have no rows.
class Backend {
 public:
  explicit Backend(const Batch& batch) : batch_(batch) {}
  virtual ~Backend() = default;

  [[nodiscard]] const Batch& batch() const { return batch_; }

  // Scratch for summing each row over `columns` columns; null where the back end needs none.
  virtual float* take_row_sum_parts(Arena& arena, int columns) const = 0;

  // Scratch that the back end keeps, for the FP8 products of a layer whose weights have this many
  // blocks each way.
  virtual void take_fp8_scratch(Arena& /*arena*/, int /*output_blocks*/, int /*input_blocks*/) {}

  // Whether the FP8 steps with an activation can give their results as blocks.
  [[nodiscard]] virtual bool quantizes_in_gemms() const { return true; }

  // Whether the steps on a Matrix also take MXFP8 and NVFP4 weights, unless their scales are
  // `across`.
  [[nodiscard]] virtual bool reads_microscaled_weights() const { return false; }

  // How the products of rows and weights are cut up for this batch, and why.
  [[nodiscard]] virtual const char* configuration(const Weights& w) const = 0;

  // Reads the counts. Called once, before any step.
  virtual void begin() = 0;

  // The same for a routed batch, whose slots it sorts.
  virtual void begin(const Routing& routing) = 0;

  // y[t] = the sum of the rows of the token's slots, in their order.
  virtual void combine(const Routing& routing, const Matrix& rows, const Matrix& y) = 0;

  // Its transpose: the row of each of a token's slots becomes x[t].
  virtual void spread(const Routing& routing, const Matrix& x, const Matrix& rows) = 0;

  // Addresses every slot, and adds up the loads, in a batch whose experts stand for ranks.
  virtual void address(const ExchangePlan& plan) = 0;

  // Each slot gets first[r] + second[r] of its row, or zero. `second` may be null.
  virtual void unsort(const Routing& routing, const float* first, const float* second,
                      const SlotValues& out) = 0;

  // y[r] = w[e] x[r] + bias. Spare rows of y become zero.
  virtual void linear(const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y) = 0;

  // z as y of linear(), stored only if present, and h from the rounded z.
  virtual void linear_activation(const Matrix& x, const Weights& w, const Bias& bias,
                                 const ScaledActivation& activation, const Matrix& z,
                                 const Matrix& h) = 0;

  // Takes dh[r] = w[e] dy[r] back through the activation. Spare rows of dprobs become zero.
  virtual void linear_activation_backward(const Matrix& dy, const Weights& w,
                                          const ScaledActivation& activation, const Matrix& z,
                                          const ActivationGradients& gradients) = 0;

  // h from z, with no product.
  virtual void activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) = 0;

  // dz and dprobs from a given dh, for a batch without experts. Either may be absent.
  virtual void activate_backward(const ScaledActivation& activation, const Matrix& z,
                                 const Matrix& dh, const Matrix& dz, const RowScalars& dprobs) = 0;

  // dw[e] becomes, or gains, the sum over its rows of dy[r] x[r]^T. If either is gathered, dw has
  // the compute type and is overwritten.
  virtual void sum_outer_products(const Matrix& dy, const Matrix& x, const WeightGradient& dw) = 0;

  // out[e] = the sum over its rows of scale[r] * dy[r].
  virtual void sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) = 0;

  // out[r] = dy[r] . bias[e]. Spare rows of out become zero.
  virtual void dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) = 0;

  virtual void clear_spare_rows(const Matrix& matrix) = 0;

  virtual void fill(void* data, std::size_t bytes, std::uint8_t value) = 0;

  void clear(void* data, std::size_t bytes) { fill(data, bytes, 0); }

  // ---- FP8. Scales are as the batch's recipe says, and values are rounded to the compute type
  // before they are quantized, so a fused step gives the bits of the separate ones. ----

  virtual void quantize(const Matrix& x, const BlockCopies& copies) = 0;

  // Leaves the padding of the scales alone.
  virtual void quantize(const Quantization& job) = 0;

  // The way back, to a tensor of FP32.
  virtual void dequantize(const Quantization& job) = 0;

  // These three are the steps above, on rowwise blocks and E4M3 weights that are not transposed.
  // layers/fp8_mlp.cpp says when the two fused ones may be asked for blocks.
  virtual void linear(const Blocks& x, const Weights& w, const Bias& bias, const Matrix& y) = 0;

  virtual void linear_activation(const Blocks& x, const Weights& w, const Bias& bias,
                                 const ScaledActivation& activation, const Matrix& z,
                                 const QuantizedActivation& h) = 0;

  virtual void linear_activation_backward(const Blocks& dy, const Weights& w,
                                          const ScaledActivation& activation, const Matrix& z,
                                          const QuantizedActivationGradients& gradients) = 0;

  // On columnwise blocks.
  virtual void sum_outer_products(const Blocks& dy, const Blocks& x, const WeightGradient& dw) = 0;

  virtual void broadcast(const std::vector<ScaleBroadcast>& jobs) = 0;

  // Zeroes the target from the last expert's end up to `bytes`.
  virtual void broadcast(const GroupedBroadcast& job, std::int64_t bytes) = 0;

  // ---- MXFP8 and NVFP4 ----

  // Raises the `amax` of each copy to the largest magnitude that it is to quantize, NaNs apart.
  virtual void measure(const Microscaling& job) = 0;

  // Zeroes the padding of the scales, and leaves whatever lies past the last expert alone.
  virtual void quantize(const Microscaling& job) = 0;

  // Zeroes that, in the arrays of a grouped tensor that have room for any counts.
  virtual void clear_spare(const MicroscaledTensor& tensor) = 0;

  // To the compute type. The scales are swizzled, unless the tensor is grouped.
  virtual void expand(const Expansion& job) = 0;

  // To FP32 in the tensor's own rows, with the tensor scale. Spare rows become zero.
  virtual void dequantize(const Expansion& job, bool undo_hadamard) = 0;

  // Of a grouped tensor. Zeroes the target from the last expert's end up to `bytes`.
  virtual void swizzle(const MicroscaledTensor& source, ScaleAtom* target, std::int64_t bytes) = 0;

  // The two tables may be absent.
  virtual void pack(const WeightPacking& job) = 0;

  virtual void sum_outer_products(const RowsInRuns& dy, const RowsInRuns& x,
                                  const WeightGradient& dw) = 0;

 private:
  Batch batch_;
};

// Of matrices side by side, each of which begins a block.
inline void quantize_in_parts(Backend& backend, const Matrix& x, const BlockCopies& copies,
                              int parts) {
  const int width = x.columns / parts;
  for (int part = 0; part < parts && copies; ++part) {
    backend.quantize(x.column_slice(part * width, width, backend.batch().dtype),
                     copies.part(part, parts));
  }
}

}  // namespace moefuse
