#include "cuda/sm80/backend.hpp"

#include <cstdint>
#include <vector>

#include "cuda/swizzle.hpp"
#include "numerics/floats.hpp"

namespace moefuse::cuda::sm80 {
namespace {

template <class Shape>
void multiply_in(const Call& call, const RowProduct& product) {
  call.dtype == DType::kBFloat16 ? multiply_rows<Shape, BFloat16>(call, product)
                                 : multiply_rows<Shape, Float16>(call, product);
}

}  // namespace

// Any of a layer's three products has two operands out of these three.
void PortableBackend::take_fp8_scratch(Arena& arena, int output_blocks, int input_blocks) {
  const std::size_t atoms =
      static_cast<std::size_t>(most_row_blocks(batch())) * (output_blocks + input_blocks) +
      static_cast<std::size_t>(batch().counts.experts) * output_blocks * input_blocks;
  if (atoms <= atom_count_) return;
  atoms_ = arena.take<ScaleAtom>(atoms);
  atom_count_ = atoms;
}

bool PortableBackend::has_rows_within(int mean) const {
  return batch().rows <= mean * batch().counts.experts;
}

const char* PortableBackend::configuration(const Weights& w) const {
  return takes_narrow_tiles(w) ? "sm80, narrow tiles: with so few rows for each expert, the time "
                                 "is that of reading the weights"
                               : "sm80, whole tiles: there are too many rows for narrow ones";
}

void PortableBackend::linear(const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y) {
  multiply(x, w, bias, ToMatrix{y});
}

void PortableBackend::linear(const Blocks& x, const Weights& w, const Bias& bias, const Matrix& y) {
  multiply(x, w, bias, ToMatrix{y});
}

void PortableBackend::linear_activation(const Matrix& x, const Weights& w, const Bias& bias,
                                        const ScaledActivation& activation, const Matrix& z,
                                        const Matrix& h) {
  multiply(x, w, bias, ToActivation{activation, z, h});
}

void PortableBackend::linear_activation(const Blocks& x, const Weights& w, const Bias& bias,
                                        const ScaledActivation& activation, const Matrix& z,
                                        const QuantizedActivation& h) {
  multiply(x, w, bias, ToActivation{activation, z, h.matrix});
}

void PortableBackend::linear_activation_backward(const Matrix& dy, const Weights& w,
                                                 const ScaledActivation& activation,
                                                 const Matrix& z,
                                                 const ActivationGradients& gradients) {
  multiply(dy, w, {}, ToActivationGradients{activation, z, gradients});
}

void PortableBackend::linear_activation_backward(const Blocks& dy, const Weights& w,
                                                 const ScaledActivation& activation,
                                                 const Matrix& z,
                                                 const QuantizedActivationGradients& gradients) {
  const ActivationGradients& matrices = gradients;
  multiply(dy, w, {}, ToActivationGradients{activation, z, matrices});
}

void PortableBackend::sum_outer_products(const Matrix& dy, const Matrix& x,
                                         const WeightGradient& dw) {
  sm80::sum_outer_products(call(), dy, x, on_device(dw), /*in_runs=*/false);
}

void PortableBackend::sum_outer_products(const RowsInRuns& dy, const RowsInRuns& x,
                                         const WeightGradient& dw) {
  sm80::sum_outer_products(call(), dy, x, on_device(dw), /*in_runs=*/true);
}

void PortableBackend::sum_outer_products(const Blocks& dy, const Blocks& x,
                                         const WeightGradient& dw) {
  ScaleAtom* unused = atoms_;
  const BroadcastBlocks left = as_operand(dy, unused);
  const BroadcastBlocks right = as_operand(x, unused);
  sm80::sum_outer_products(call(), left, right, on_device(dw));
}

template <class Rows, class Result>
void PortableBackend::multiply(const Rows& x, const Weights& w, const Bias& bias,
                               const Result& result) {
  ScaleAtom* unused = atoms_;
  const RowProduct product{as_operand(x, unused), as_operand(w, unused), bias, result};
  takes_narrow_tiles(w) ? multiply_narrow(product) : multiply_in<Wide>(call(), product);
  complete(result, w.rows());
}

void PortableBackend::multiply_narrow(const RowProduct& product) {
  multiply_in<Narrow>(call(), product);
}

void PortableBackend::complete(const ToMatrix& result, int /*columns*/) {
  clear_spare_rows(result.y);
}
void PortableBackend::complete(const ToActivation& result, int /*columns*/) {
  if (result.z) clear_spare_rows(result.z);
}
void PortableBackend::complete(const ToActivationGradients& result, int columns) {
  finish_dprobs(result.gradients, columns);
}

BroadcastBlocks PortableBackend::as_operand(const Blocks& x, ScaleAtom*& unused) {
  ScaleAtom* const atoms = unused;
  unused += std::int64_t{most_row_blocks(batch())} * x.width;
  cuda::broadcast(call(), x, atoms);
  return {x, atoms};
}

PackedWeights PortableBackend::as_operand(Weights w, ScaleAtom*& unused) {
  if (w.scales[0]) broadcast_scales(w, unused);
  if (!w.microscales[0]) return {located(w)};
  PackedWeights packed{w, format_of(batch().recipe)};
  for (int part = 0; part < w.part_count(); ++part) {
    const PointerTables& tables = packed.tables[part] = {table(2 * part), table(2 * part + 1)};
    pack({microscaled_part(w, part, packed.format), nullptr, tables.values, tables.scales});
  }
  return packed;
}

void PortableBackend::broadcast_scales(Weights& w, ScaleAtom*& unused) {
  const int experts = batch().counts.experts;
  std::vector<ScaleBroadcast> jobs;
  for (int part = 0; part < w.part_count(); ++part) {
    const WeightScales& scales = w.scales[part];
    const Matrix& shape = w.parts[part].stored;
    jobs.push_back({scales.data, scales.expert_stride, scales.row_stride, scales.column_stride,
                    unused, experts, shape.rows, blocks_in(shape.columns), /*square=*/true,
                    /*takes_any_scale=*/true});
    const std::int64_t atoms = jobs.back().atoms();
    w.microscales[part] = {{{unused}, experts, atoms / experts * ScaleAtom::kBytes}};
    unused += atoms;
  }
  broadcast(jobs);
}

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, const Queue& queue) {
  return std::make_unique<PortableBackend>(batch, arena, queue);
}

}  // namespace moefuse::cuda::sm80
