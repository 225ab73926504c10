#include "cpu/routing.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>

#include "cpu/convert.hpp"

namespace moefuse::cpu {
namespace {

constexpr int kTaskTokens = 32;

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
  const auto key_of = [&](int token, int k) {
    return slots.key(token, k, slots.expert_ids.integer(token, k));
  };
  std::vector<int> counts(experts);
  for_each_slot(slots, [&](int /*slot*/, int token, int k) {
    if (const int key = key_of(token, k); key != kSkippedSlot) ++counts[key];
  });

  std::vector<int> next_row(experts);
  std::exclusive_scan(counts.begin(), counts.end(), next_row.begin(), 0);
  for (int key = 0; key < experts; ++key) counts[key] = routing.fitting(next_row[key], counts[key]);
  for_each_slot(slots, [&](int slot, int token, int k) {
    const int key = key_of(token, k);
    routing.place(slot, token, k, key != kSkippedSlot ? next_row[key]++ : kSkippedSlot);
  });
  return counts;
}

void combine(const Call& call, const Routing& routing, const Matrix& rows, const Matrix& y) {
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

void spread(const Call& call, const Routing& routing, const Matrix& x, const Matrix& rows) {
  const int top_k = routing.slots.top_k;
  const std::size_t element_bytes = size_of(call.dtype);
  const std::vector<Range> tasks = split({0, x.rows}, kTaskTokens);
  call.in_parallel(tasks.size(), [&](std::size_t task, int /*thread*/) {
    for (int slot = tasks[task].begin * top_k; slot < tasks[task].end() * top_k; ++slot) {
      const int row = routing.row_of_slot[slot];
      if (row == kSkippedSlot) continue;
      std::memcpy(rows.row_slice(row, 1, element_bytes).data,
                  x.row_slice(slot / top_k, 1, element_bytes).data, x.columns * element_bytes);
    }
  });
}

void address(const Call& call, const ExchangePlan& plan) {
  const auto first_row = [&](int rank) { return call.experts[rank].begin; };
  const auto count = [&](int load) {
    if (load != kNoLoad) ++plan.loads[load];
  };
  for (int slot = 0; slot < plan.sorted.slots.count(); ++slot) {
    const SlotLoads loads = plan.address(slot, first_row);
    count(loads.of_parcel);
    count(loads.of_slot);
  }
}

void unsort(const Routing& routing, const float* first, const float* second,
            const SlotValues& out) {
  for (int slot = 0; slot < routing.slots.count(); ++slot) routing.unsort(slot, first, second, out);
}

}  // namespace moefuse::cpu
