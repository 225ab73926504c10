#include "layers/routed_mlp.hpp"

namespace moefuse {
namespace {

RowScalars as_scalars(float* values) { return {values, DType::kFloat32, 1}; }

}  // namespace

RoutedPass::RoutedPass(Arena& arena, const Batch& batch, const RoutedMlp& layer)
    : routing_{layer.slots, batch.rows, arena.take<int>(batch.slots), arena.take<int>(batch.rows),
               layer.slots.probs ? arena.take<float>(batch.rows) : nullptr},
      grouped_(layer.experts) {
  grouped_.fc1.x = gathered(layer.experts.fc1.x);
  grouped_.activation.probs = grouped_.b2.scale = as_scalars(routing_.prob_of_row);
}

Matrix RoutedPass::gathered(Matrix of_tokens) const {
  of_tokens.rows = routing_.rows;
  of_tokens.tokens = routing_.token_of_row;
  return of_tokens;
}

RoutedForward::RoutedForward(Arena& arena, const Batch& batch, const RoutedMlp& layer)
    : RoutedPass(arena, batch, layer),
      y_of_rows_(arena.take_matrix(batch, layer.experts.w2.rows())) {}

RoutedBackward::RoutedBackward(Arena& arena, const Batch& batch, const RoutedMlp& layer,
                               const RoutedMlpGradients& gradients)
    : RoutedPass(arena, batch, layer), gradients_(gradients), of_rows_(gradients.experts) {
  if (Matrix& dx = of_rows_.fc1.dx) dx = arena.take_matrix(batch, dx.columns);
  if (!gradients.dprobs) return;
  of_rows_.dprobs = as_scalars(arena.take<float>(batch.rows));
  if (layer.experts.b2.values) of_rows_.fc2.dbias_scale = as_scalars(arena.take<float>(batch.rows));
}

void RoutedBackward::finish(Backend& backend) const {
  if (of_rows_.fc1.dx) backend.combine(routing(), of_rows_.fc1.dx, gradients_.experts.fc1.dx);
  if (!gradients_.dprobs) return;
  backend.unsort(routing(), static_cast<const float*>(of_rows_.dprobs.data),
                 static_cast<const float*>(of_rows_.fc2.dbias_scale.data), gradients_.dprobs);
}

}  // namespace moefuse
