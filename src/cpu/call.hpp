#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/views.hpp"
#include "numerics/quantized_layout.hpp"

namespace moefuse::cpu {

struct Range {
  int begin;
  int size;

  [[nodiscard]] int end() const { return begin + size; }
};

// Consecutive rows of one expert.
struct Segment {
  int expert;
  Range rows;
};

// Cuts `whole` into pieces of at most `most`.
inline std::vector<Range> split(Range whole, int most) {
  std::vector<Range> pieces;
  for (int begin = whole.begin; begin < whole.end(); begin += most) {
    pieces.push_back({begin, std::min(most, whole.end() - begin)});
  }
  return pieces;
}

// What every step of one call shares. Work is cut up by shapes and counts alone, and each result
// has one writer, so neither the number of threads nor their timing changes a bit.
struct Call {
  DType dtype;
  bool power_of_two;
  int threads;
  std::vector<Range> experts;     // each one's rows
  std::vector<RowTotals> before;  // those of the experts before each, and then of all

  [[nodiscard]] int live_rows() const { return experts.back().end(); }

  // Whether this matrix of a stack is the weight of an expert without rows.
  [[nodiscard]] bool is_idle(int matrix) const {
    return before.size() > 1 && experts[matrix].size == 0;
  }

  [[nodiscard]] std::vector<Segment> segments(int most_rows) const {
    std::vector<Segment> all;
    for (int expert = 0; expert < static_cast<int>(experts.size()); ++expert) {
      for (const Range rows : split(experts[expert], most_rows)) all.push_back({expert, rows});
    }
    return all;
  }

  // Calls body(task, thread) for each task, with thread < threads. `body` must not throw.
  template <class Body>
  void in_parallel(std::size_t tasks, Body body) const {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (tasks > 1)
    for (std::size_t task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
  }
};

}  // namespace moefuse::cpu
