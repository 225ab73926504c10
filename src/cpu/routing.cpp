#include "cpu/routing.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>

#include "cpu/convert.hpp"

namespace moefuse::cpu {
namespace {

// Calls body(slot, token, k) for each, in order.
template <class Body>
void for_each_slot(const Slots& slots, Body body) {
  for (int token = 0; token < slots.tokens; ++token) {
    for (int k = 0; k < slots.top_k; ++k) body(token * slots.top_k + k, token, k);
  }
}

}  // namespace

std::vector<int> sort_slots(const Routing& routing, int experts) {
  const Slots& slots = routing.slots;
  std::vector<int> counts(experts);
  for_each_slot(slots, [&](int /*slot*/, int token, int k) {
    const std::int64_t id = slots.expert_ids.integer(token, k);
    if (names_expert(id, experts)) ++counts[id];
  });

  std::vector<int> next_row(experts);
  std::exclusive_scan(counts.begin(), counts.end(), next_row.begin(), 0);
  for_each_slot(slots, [&](int slot, int token, int k) {
    const std::int64_t id = slots.expert_ids.integer(token, k);
    const int row = names_expert(id, experts) ? next_row[id]++ : kSkippedSlot;
    routing.place(slot, token, k, row);
  });
  return counts;
}

void combine(const Call& call, const Routing& routing, const Matrix& rows, const Matrix& y) {
  constexpr int kTaskTokens = 32;
  constexpr int kColumnsAtOnce = 1024;
  const int top_k = routing.slots.top_k;
  const std::vector<Range> tasks = split({0, y.rows}, kTaskTokens);
  const std::vector<Range> column_blocks = split({0, y.columns}, kColumnsAtOnce);
  call.in_parallel(tasks.size(), [&](std::size_t task, int /*thread*/) {
    std::array<float, kColumnsAtOnce> sums{};
    std::array<float, kColumnsAtOnce> term{};
    for (int token = tasks[task].begin; token < tasks[task].end(); ++token) {
      for (const Range columns : column_blocks) {
        std::fill_n(sums.begin(), columns.size, 0.0F);
        for (int k = 0; k < top_k; ++k) {
          const int row = routing.row_of_slot[token * top_k + k];
          if (row == kSkippedSlot) continue;
          widen(call.dtype, rows, row, columns, term.data());
          std::transform(sums.begin(), sums.begin() + columns.size, term.begin(), sums.begin(),
                         std::plus{});
        }
        narrow(call.dtype, sums.data(), y, token, columns);
      }
    }
  });
}

void unsort(const Routing& routing, const float* first, const float* second,
            const SlotValues& out) {
  for (int slot = 0; slot < routing.slots.count(); ++slot) routing.unsort(slot, first, second, out);
}

}  // namespace moefuse::cpu
