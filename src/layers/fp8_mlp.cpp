#include "layers/fp8_mlp.hpp"

namespace moefuse {
namespace {

// Whether gate and up columns come in pieces of `size` that begin at multiples of it, as scales
// count them, or else alternate within such a piece. A GEMM's tile then holds whole blocks.
bool has_whole_pieces(const Mlp& layer, int size) {
  const int run = layer.activation.layout.run;
  return inputs_of(layer.activation.function) == 1 || layer.fc1.w.part_count() == 2 ||
         run % size == 0 || size % run == 0;
}

// Half a block of gate and half a block of up each need one scale of w1.
bool fuses_h(const Mlp& layer) { return has_whole_pieces(layer, kBlockSize / 2); }

bool fuses_dz(const Mlp& layer) { return has_whole_pieces(layer, kBlockSize); }

}  // namespace

const char* unfused_fp8_steps(const Backend& backend, const Mlp& layer) {
  if (!backend.quantizes_in_gemms()) {
    return "the activation is fused, and quantizing h and its gradient are passes of their own, as "
           "the portable kernels quantize nothing";
  }
  if (!fuses_h(layer)) {
    return "the activation and the quantizing of h and of its gradient are passes of their own, as "
           "the gate's run is no multiple or divisor of 64";
  }
  if (!fuses_dz(layer)) {
    return "quantizing the activation's gradient is a pass of its own, as the gate's run is no "
           "multiple or divisor of 128";
  }
  return "";
}

Fp8MlpForward::Fp8MlpForward(Arena& arena, Backend& backend, const Mlp& layer)
    : layer_(layer),
      fc1_(arena, backend, layer.fc1),
      h_rowwise_(arena.take_blocks(backend.batch(), blocks_in(layer.expert_size()))),
      w2_(arena, backend.batch(), layer.w2) {
  take_fp8_scratch(arena, backend, layer.w2);
  if (backend.quantizes_in_gemms()) {
    if (fuses_h(layer)) return;
    z_ = arena.take_matrix(backend.batch(), layer.fc1.w.rows());
  }
  h_ = arena.take_matrix(backend.batch(), layer.expert_size());
}

void Fp8MlpForward::run(Backend& backend, const Matrix& z, const Matrix& y) const {
  if (!y) return;
  if (z_) {
    const Matrix& product = z ? z : z_;
    fc1_.run(backend, product);
    backend.activate(layer_.activation, product, h_);
  } else {
    fc1_.run(backend, layer_.activation, z, {h_, h_rowwise_});
  }
  if (h_) backend.quantize(h_, {h_rowwise_, {}});
  backend.linear(h_rowwise_, w2_.prepare(backend), layer_.b2, y);
}

Fp8MlpBackward::Fp8MlpBackward(Arena& arena, Backend& backend, const Mlp& layer,
                               const MlpGradients& gradients)
    : layer_(layer),
      gradients_(gradients),
      fc1_(arena, backend, layer.fc1, gradients.fc1),
      dy_{{}, gradients.fc2.dy_columnwise},
      h_columnwise_(gradients.h_columnwise) {
  const Batch& batch = backend.batch();
  const int dy_width = blocks_in(layer.w2.rows());
  take_fp8_scratch(arena, backend, layer.w2);
  if (gradients.fc2.has_dw()) {
    if (!dy_.columnwise) dy_.columnwise = arena.take_blocks(batch, dy_width);
    if (!h_columnwise_) h_columnwise_ = arena.take_blocks(batch, blocks_in(layer.expert_size()));
  }
  const bool needs_dh = gradients.need_dz() || gradients.dprobs;
  if (needs_dh && backend.quantizes_in_gemms()) {
    activation_.h_columnwise = h_columnwise_;
  } else if (gradients.need_h()) {
    activation_.h = arena.take_matrix(batch, layer.expert_size());
  }
  if (!needs_dh) return;

  dy_.rowwise = arena.take_blocks(batch, dy_width);
  transposed_w2_ = {arena, batch, layer.w2.transpose()};
  const bool makes_dz_blocks = backend.quantizes_in_gemms() && fuses_dz(layer);
  if (makes_dz_blocks) {
    activation_.dz_blocks = fc1_.dy_blocks();
    activation_.dz_parts = layer.fc1.w.part_count();
  }
  if (gradients.fc1.dbias || (gradients.need_dz() && !makes_dz_blocks)) {
    activation_.dz = arena.take_matrix(batch, layer.fc1.w.rows());
  }
  if (gradients.dprobs) {
    activation_.dprobs = gradients.dprobs;
    activation_.dprobs_parts = backend.take_row_sum_parts(arena, layer.expert_size());
  }
}

void Fp8MlpBackward::run(Backend& backend, const Matrix& z, const Matrix& dy) const {
  if (dy_) backend.quantize(dy, dy_);
  if (dy_.rowwise) {
    backend.linear_activation_backward(dy_.rowwise, transposed_w2_.prepare(backend),
                                       layer_.activation, z, activation_);
  } else if (activation_.h) {
    backend.activate(layer_.activation, z, activation_.h);
  }
  if (activation_.h) backend.quantize(activation_.h, {{}, h_columnwise_});

  if (gradients_.fc2.has_dw()) {
    backend.sum_outer_products(dy_.columnwise, h_columnwise_, gradients_.fc2.dw[0]);
  }
  bias_backward(backend, layer_.b2, dy, gradients_.fc2);
  if (activation_.dz_blocks) {
    fc1_.run_on_blocks(backend, activation_.dz);
  } else {
    fc1_.run(backend, activation_.dz);
  }
}

}  // namespace moefuse
