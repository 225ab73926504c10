#include "cpu/rowwise.hpp"

#include <algorithm>
#include <array>

#include "numerics/activations.hpp"
#include "numerics/row_scalars.hpp"

namespace moefuse::cpu {
namespace {

// Calls body(expert, row) for each live row.
template <class Body>
void for_each_row(const Call& call, Body body) {
  constexpr int kTaskRows = 32;
  const std::vector<Segment> segments = call.segments(kTaskRows);
  call.in_parallel(segments.size(), [&](std::size_t task, int /*thread*/) {
    const auto [expert, rows] = segments[task];
    for (int row = rows.begin; row < rows.end(); ++row) body(expert, row);
  });
}

// Calls body(column of h, column of its gate, the activation there) along one row of z.
template <class T, class Function, class Body>
void for_each_activation(Function function, GateLayout layout, const Matrix& z, int row,
                         Body body) {
  const T* values = z.at<T>(row);
  for (int first = 0; first < z.columns / 2; first += layout.run) {
    const int first_gate = layout.gate_column(first);
    for (int i = 0; i < layout.run; ++i) {
      const int gate = first_gate + i;
      body(first + i, gate,
           function(static_cast<float>(values[gate]),
                    static_cast<float>(values[gate + layout.run])));
    }
  }
}

void clear_spare_rows(const Call& call, const RowScalars& scalars, int rows) {
  for (int row = call.live_rows(); row < rows; ++row) store_scalar(scalars, row, 0.0F);
}

template <class T, class Function>
void activate_row_backward(Function function, const ScaledActivation& activation, const Matrix& z,
                           const Matrix& dh, const ActivationGradients& out, int row) {
  const GateLayout layout = activation.function.layout;
  const float scale = load_scale(activation.probs, row);
  float dprob = 0.0F;
  for_each_activation<T>(function, layout, z, row, [&](int column, int gate, GluPoint point) {
    const auto upstream = static_cast<float>(*dh.at<T>(row, column));
    dprob += upstream * point.value;
    if (out.h) *out.h.at<T>(row, column) = T(scale * point.value);
    if (out.dz) {
      *out.dz.at<T>(row, gate) = T(scale * upstream * point.by_gate);
      *out.dz.at<T>(row, gate + layout.run) = T(scale * upstream * point.by_up);
    }
  });
  if (out.dprobs) store_scalar(out.dprobs, row, dprob);
}

}  // namespace

void activate(const Call& call, const ScaledActivation& activation, const Matrix& z,
              const Matrix& h) {
  call.visit_element([&](auto element) {
    using T = decltype(element);
    visit_glu(activation.function, [&](auto function) {
      for_each_row(call, [&](int /*expert*/, int row) {
        const float scale = load_scale(activation.probs, row);
        T* target = h.at<T>(row);
        for_each_activation<T>(function, activation.function.layout, z, row,
                               [&](int column, int /*gate*/, GluPoint point) {
                                 target[column] = T(scale * point.value);
                               });
      });
    });
  });
}

void activate_backward(const Call& call, const ScaledActivation& activation, const Matrix& z,
                       const Matrix& dh, const ActivationGradients& gradients) {
  call.visit_element([&](auto element) {
    using T = decltype(element);
    visit_glu(activation.function, [&](auto function) {
      for_each_row(call, [&](int /*expert*/, int row) {
        activate_row_backward<T>(function, activation, z, dh, gradients, row);
      });
    });
  });
  if (gradients.dprobs) clear_spare_rows(call, gradients.dprobs, z.rows);
}

void sum_rows(const Call& call, const Matrix& dy, const RowScalars& scale, const Matrix& out) {
  constexpr int kTaskColumns = 512;
  const std::vector<Range> blocks = split({0, out.columns}, kTaskColumns);
  call.visit_element([&](auto element) {
    using T = decltype(element);
    call.in_parallel(out.rows * blocks.size(), [&](std::size_t task, int /*thread*/) {
      const auto expert = static_cast<int>(task / blocks.size());
      const Range columns = blocks[task % blocks.size()];
      std::array<float, kTaskColumns> sums{};
      for (int row = call.experts[expert].begin; row < call.experts[expert].end(); ++row) {
        const float factor = load_scale(scale, row);
        const T* values = dy.at<T>(row, columns.begin);
        for (int i = 0; i < columns.size; ++i) sums[i] += factor * static_cast<float>(values[i]);
      }
      std::transform(sums.begin(), sums.begin() + columns.size, out.at<T>(expert, columns.begin),
                     [](float sum) { return T(sum); });
    });
  });
}

void dot_rows(const Call& call, const Matrix& dy, const Matrix& bias, const RowScalars& out) {
  call.visit_element([&](auto element) {
    using T = decltype(element);
    for_each_row(call, [&](int expert, int row) {
      const T* left = dy.at<T>(row);
      const T* right = bias.at<T>(expert);
      float sum = 0.0F;
      for (int i = 0; i < dy.columns; ++i)
        sum += static_cast<float>(left[i]) * static_cast<float>(right[i]);
      store_scalar(out, row, sum);
    });
  });
  clear_spare_rows(call, out, dy.rows);
}

}  // namespace moefuse::cpu
