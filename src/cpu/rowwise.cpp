#include "cpu/rowwise.hpp"

#include <algorithm>
#include <array>
#include <variant>
#include <vector>

#include "cpu/convert.hpp"
#include "numerics/activations.hpp"
#include "numerics/row_scalars.hpp"

namespace moefuse::cpu {
namespace {

// Calls body(expert, row, thread) for each live row.
template <class Body>
void for_each_row(const Call& call, Body body) {
  constexpr int kTaskRows = 32;
  const std::vector<Segment> segments = call.segments(kTaskRows);
  call.in_parallel(segments.size(), [&](std::size_t task, int thread) {
    const auto [expert, rows] = segments[task];
    for (int row = rows.begin; row < rows.end(); ++row) body(expert, row, thread);
  });
}

// One row of z and of h in FP32, or of their gradients.
struct WideRow {
  WideRow(int z_columns, int inputs) : z(z_columns), h(z_columns / inputs) {}

  std::vector<float> z;
  std::vector<float> h;

  // Calls body(gate, up, h) on references to each activation's three values.
  template <class Body>
  void for_each_activation(GateLayout layout, Body body) {
    if (z.size() == h.size()) {
      float no_up = 0.0F;  // NOLINT(misc-const-correctness): the backward pass writes to it
      for (std::size_t i = 0; i < h.size(); ++i) body(z[i], no_up, h[i]);
      return;
    }
    for (int first = 0; first < static_cast<int>(h.size()); first += layout.run) {
      const int gate = layout.gate_column(first);
      for (int i = 0; i < layout.run; ++i) {
        body(z[gate + i], z[gate + layout.run + i], h[first + i]);
      }
    }
  }
};

Range whole_row(const Matrix& matrix) { return {0, matrix.columns}; }

// Calls body(the activation's function, row, its prob, a WideRow with its z) for each live row.
template <class Body>
void for_each_row_of_z(const Call& call, const ScaledActivation& activation, const Matrix& z,
                       Body body) {
  std::vector<WideRow> wide_rows(call.threads, WideRow(z.columns, inputs_of(activation.function)));
  const auto walk = [&](auto function) {
    for_each_row(call, [&](int /*expert*/, int row, int thread) {
      WideRow& wide = wide_rows[thread];
      widen(call.dtype, z, row, whole_row(z), wide.z.data());
      body(function, row, load_scale(activation.probs, row), wide);
    });
  };
  std::visit(walk, activation.function);
}

void clear_spare_rows(const Call& call, const RowScalars& scalars, int rows) {
  for (int row = call.live_rows(); row < rows; ++row) store_scalar(scalars, row, 0.0F);
}

}  // namespace

void activate(const Call& call, const ScaledActivation& activation, const Matrix& z,
              const Matrix& h) {
  for_each_row_of_z(call, activation, z, [&](auto function, int row, float scale, WideRow& wide) {
    wide.for_each_activation(activation.layout, [&](float gate, float up, float& value) {
      value = scale * function(gate, up).value;
    });
    narrow(call.dtype, wide.h.data(), h, row, whole_row(h));
  });
}

void activate_backward(const Call& call, const ScaledActivation& activation, const Matrix& z,
                       const Matrix& dh, const ActivationGradients& out) {
  for_each_row_of_z(call, activation, z, [&](auto function, int row, float scale, WideRow& wide) {
    widen(call.dtype, dh, row, whole_row(dh), wide.h.data());

    // In place, z becomes dz and dh becomes h.
    float dprob = 0.0F;
    wide.for_each_activation(activation.layout, [&](float& gate, float& up, float& h) {
      const Point point = function(gate, up);
      dprob += h * point.value;
      gate = scale * h * point.by_gate;
      up = scale * h * point.by_up;
      h = scale * point.value;
    });

    if (out.dz) narrow(call.dtype, wide.z.data(), out.dz, row, whole_row(z));
    if (out.h) narrow(call.dtype, wide.h.data(), out.h, row, whole_row(dh));
    if (out.dprobs) store_scalar(out.dprobs, row, dprob);
  });
  if (out.dprobs) clear_spare_rows(call, out.dprobs, z.rows);
}

void sum_rows(const Call& call, const Matrix& dy, const RowScalars& scale, const Matrix& out) {
  constexpr int kTaskColumns = 512;
  const std::vector<Range> blocks = split({0, out.columns}, kTaskColumns);
  visit_float(call.dtype, [&](auto element) {
    using T = decltype(element);
    call.in_parallel(out.rows * blocks.size(), [&](std::size_t task, int /*thread*/) {
      const auto expert = static_cast<int>(task / blocks.size());
      const Range columns = blocks[task % blocks.size()];
      std::array<float, kTaskColumns> sums{};
      for (int row = call.experts[expert].begin; row < call.experts[expert].end(); ++row) {
        const float factor = load_scale(scale, row);
        const T* values = dy.at<T>(dy.row_in_data(row), columns.begin);
        for (int i = 0; i < columns.size; ++i) sums[i] += factor * static_cast<float>(values[i]);
      }
      std::transform(sums.begin(), sums.begin() + columns.size, out.at<T>(expert, columns.begin),
                     [](float sum) { return T(sum); });
    });
  });
}

void dot_rows(const Call& call, const Matrix& dy, const Matrix& bias, const RowScalars& out) {
  visit_float(call.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_row(call, [&](int expert, int row, int /*thread*/) {
      const T* left = dy.at<T>(dy.row_in_data(row));
      const T* right = bias.at<T>(expert);
      float sum = 0.0F;
      for (int i = 0; i < dy.columns; ++i) {
        sum += static_cast<float>(left[i]) * static_cast<float>(right[i]);
      }
      store_scalar(out, row, sum);
    });
  });
  clear_spare_rows(call, out, dy.rows);
}

void clear_spare_rows(const Call& call, const Matrix& matrix) {
  visit_float(call.dtype, [&](auto element) {
    using T = decltype(element);
    for (int row = call.live_rows(); row < matrix.rows; ++row) {
      std::fill_n(matrix.at<T>(row), matrix.columns, T{});
    }
  });
}

}  // namespace moefuse::cpu
