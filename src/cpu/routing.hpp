// The steps of layers/backend.hpp between tokens and rows.
#pragma once

#include <vector>

#include "core/views.hpp"
#include "cpu/call.hpp"
#include "layers/exchange.hpp"
#include "layers/routing.hpp"

namespace moefuse::cpu {

// Returns each expert's count.
std::vector<int> sort_slots(const Routing& routing, int experts);

void combine(const Call& call, const Routing& routing, const Matrix& rows, const Matrix& y);

void spread(const Call& call, const Routing& routing, const Matrix& x, const Matrix& rows);

void address(const Call& call, const ExchangePlan& plan);

void unsort(const Routing& routing, const float* first, const float* second, const SlotValues& out);

}  // namespace moefuse::cpu
