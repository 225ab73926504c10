#include "layers/fp8_linear.hpp"

namespace moefuse {

Fp8LinearForward::Fp8LinearForward(Arena& arena, Backend& backend, const Linear& layer)
    : layer_(layer),
      x_{arena.take_blocks(backend.batch(), blocks_in(layer.w.columns())), layer.x_columnwise},
      w_(arena, backend.batch(), layer.w) {
  take_fp8_scratch(arena, backend, layer.w);
}

void Fp8LinearForward::run(Backend& backend, const Matrix& y) const {
  if (!y) return;
  backend.quantize(layer_.x, x_);
  backend.linear(x_.rowwise, w_.prepare(backend), layer_.bias, y);
}

void Fp8LinearForward::run(Backend& backend, const ScaledActivation& activation, const Matrix& z,
                           const QuantizedActivation& h) const {
  backend.quantize(layer_.x, x_);
  backend.linear_activation(x_.rowwise, w_.prepare(backend), layer_.bias, activation, z, h);
}

Fp8LinearBackward::Fp8LinearBackward(Arena& arena, Backend& backend, const Linear& layer,
                                     const LinearGradients& gradients)
    : layer_(layer), gradients_(gradients), dy_{{}, gradients.dy_columnwise} {
  const Batch& batch = backend.batch();
  take_fp8_scratch(arena, backend, layer.w);
  const int dy_width = layer.w.part_count() * blocks_in(layer.w.parts[0].rows());
  if (gradients.dx) {
    dy_.rowwise = arena.take_blocks(batch, dy_width);
    transposed_w_ = {arena, batch, layer.w.transpose()};
  }
  if (!gradients.has_dw()) return;
  if (!dy_.columnwise) dy_.columnwise = arena.take_blocks(batch, dy_width);
  if (!layer.x_columnwise) x_made_here_ = arena.take_blocks(batch, blocks_in(layer.w.columns()));
}

void Fp8LinearBackward::run(Backend& backend, const Matrix& dy) const {
  quantize_in_parts(backend, dy, dy_, layer_.w.part_count());
  run_on_blocks(backend, dy);
}

void Fp8LinearBackward::run_on_blocks(Backend& backend, const Matrix& dy) const {
  if (gradients_.dx) backend.linear(dy_.rowwise, transposed_w_.prepare(backend), {}, gradients_.dx);
  if (x_made_here_) backend.quantize(layer_.x, {{}, x_made_here_});
  const Blocks& x = x_made_here_ ? x_made_here_ : layer_.x_columnwise;
  const int parts = layer_.w.part_count();
  for (int part = 0; part < parts; ++part) {
    if (!gradients_.dw[part]) continue;
    backend.sum_outer_products(dy_.columnwise.part(part, parts), x, gradients_.dw[part]);
  }
  bias_backward(backend, layer_.bias, dy, gradients_);
}

}  // namespace moefuse
