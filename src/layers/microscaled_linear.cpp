#include "layers/microscaled_linear.hpp"

namespace moefuse {

MicroscaledLinearForward::MicroscaledLinearForward(Arena& arena, const Backend& backend,
                                                   const Linear& layer)
    : layer_(layer),
      x_(arena, backend.batch(), layer.w.columns(),
         {/*rowwise=*/true, /*columnwise=*/false, layer.x_kept}),
      w_(arena, backend, layer.w) {}

void MicroscaledLinearForward::run(Backend& backend, const Matrix& y) const {
  x_.make_from(backend, layer_.x);
  if (y) backend.linear(x_.rowwise(), w_.prepare(backend), layer_.bias, y);
}

void MicroscaledLinearForward::run(Backend& backend, const ScaledActivation& activation,
                                   const Matrix& z, const Matrix& h) const {
  x_.make_from(backend, layer_.x);
  if (h) {
    backend.linear_activation(x_.rowwise(), w_.prepare(backend), layer_.bias, activation, z, h);
  }
}

MicroscaledWeightGradient::MicroscaledWeightGradient(Arena& arena, const Batch& batch,
                                                     const MicroscaledTensor& dy,
                                                     const MicroscaledTensor& x)
    : dy_(arena, batch, dy.columns, {/*rowwise=*/false, /*columnwise=*/true, dy}),
      x_(arena, batch, x.columns, {/*rowwise=*/false, /*columnwise=*/true, x}) {}

void MicroscaledWeightGradient::run(Backend& backend, const WeightGradient& dw) const {
  dy_.restore(backend);
  x_.restore(backend);
  backend.sum_outer_products(dy_.columnwise(), x_.columnwise(), dw);
}

MicroscaledLinearBackward::MicroscaledLinearBackward(Arena& arena, const Backend& backend,
                                                     const Linear& layer,
                                                     const LinearGradients& gradients,
                                                     std::optional<AfterActivation> second)
    : layer_(layer), gradients_(gradients), restores_x_(layer.x_kept && !second) {
  const Batch& batch = backend.batch();
  const bool needs_dx = second ? second->needs_dx : static_cast<bool>(gradients.dx);
  dy_ = {arena,
         batch,
         layer.w.rows(),
         {needs_dx, gradients.has_dw(), gradients.dy_kept, second ? 2 : 1}};
  x_ = {arena, batch, layer.w.columns(), {/*rowwise=*/false, gradients.has_dw(), layer.x_kept}};
  if (needs_dx) transposed_w_ = {arena, backend, layer.w.transpose()};
}

void MicroscaledLinearBackward::run(Backend& backend, const Matrix& dy) const {
  run(backend, dy,
      [&](const Matrix& rows, const Weights& w) { backend.linear(rows, w, {}, gradients_.dx); });
}

void MicroscaledLinearBackward::finish(Backend& backend, const Matrix& dy) const {
  restores_x_ ? x_.restore(backend) : x_.make_from(backend, layer_.x);
  const int outputs = layer_.w.parts[0].rows();
  for (int part = 0; part < layer_.w.part_count(); ++part) {
    if (!gradients_.dw[part]) continue;
    const RowsInRuns of_part{
        dy_.columnwise().column_slice(part * outputs, outputs, backend.batch().dtype)};
    backend.sum_outer_products(of_part, x_.columnwise(), gradients_.dw[part]);
  }
  bias_backward(backend, layer_.bias, dy, gradients_);
}

}  // namespace moefuse
