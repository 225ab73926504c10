// The C entries that take tokens to other ranks' experts, and back.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "api/checks.hpp"
#include "api/pass.hpp"
#include "api/tensor_reader.hpp"
#include "core/error.hpp"
#include "layers/exchange.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {
namespace {

constexpr moefuse_tensor kAbsent{};

class ExchangeArguments {
 public:
  explicit ExchangeArguments(const moefuse_exchange& job, const moefuse_tensor& ids = kAbsent)
      : reader(job.x), ranks_(job.ranks), capacity_(job.capacity) {
    if (job.ranks < 1 || job.ranks > kMaxExperts) {
      fail(Fault::kValue, "ranks: expected 1 to ", kMaxExperts, ", got ", job.ranks);
    }
    if (job.experts < 1 || job.experts % job.ranks != 0) {
      fail(Fault::kValue, "experts: expected a positive multiple of the ", job.ranks,
           " ranks, got ", job.experts);
    }
    hidden_.size = reader.width({"x", job.x}, 1, "H");
    x = reader.matrix({"x", job.x}, {"T", reader.rows().size}, hidden_);
    slots = reader.slots(job.top_k, job.experts, {"expert_ids", ids}, {"probs", job.probs});
    slots.experts_per_rank = job.experts / job.ranks;

    const int most_parcels = kMaxRows / slots.top_k;
    if (job.capacity < 0 || job.capacity > most_parcels / job.ranks) {
      fail(Fault::kValue, "capacity: expected at most ", most_parcels / job.ranks, " for ",
           job.ranks, " ranks and ", slots.top_k, " slots, got ", job.capacity);
    }
    parcels_.size = job.capacity > 0 ? job.ranks * job.capacity
                                     : slots.tokens * std::min(slots.top_k, job.ranks);
    if (parcels_.size > most_parcels) {
      fail(Fault::kValue, "x: expected tokens for at most ", most_parcels, " parcels of ",
           slots.top_k, " slots, got up to ", parcels_.size);
    }
    int* routes =
        array<int>({"routes", job.routes}, DType::kInt32, std::int64_t{2} * slots.count());
    routes_ = {routes, routes + slots.count()};
  }

  [[nodiscard]] Batch batch_of_ranks() const { return reader.routed_batch(slots, ranks_); }

  [[nodiscard]] Routing sorting(Arena& arena) const {
    return {slots, slots.count(), arena.take<int>(slots.count()), arena.take<int>(slots.count())};
  }

  [[nodiscard]] ExchangePlan plan(const Routing& sorted, const moefuse_tensor& parcel_slots,
                                  const moefuse_tensor& loads) const {
    return {
        sorted,
        ranks_,
        capacity_,
        routes_,
        array<ParcelSlot>({"parcel_slots", parcel_slots}, DType::kInt32, 2 * parcel_slot_count()),
        array<int>({"loads", loads}, DType::kInt32, std::int64_t{kLoads} * ranks_)};
  }

  [[nodiscard]] Matrix parcels(const moefuse_tensor& tensor) const {
    require_rank({"parcels", tensor}, 2, "[P, H]");
    return reader.matrix({"parcels", tensor}, parcels_, hidden_);
  }

  [[nodiscard]] const float* parcel_probs(const moefuse_tensor& tensor) const {
    return array<float>({"parcel_probs", tensor}, DType::kFloat32, parcel_slot_count());
  }

  [[nodiscard]] std::int64_t parcel_slot_count() const {
    return std::int64_t{parcels_.size} * slots.top_k;
  }

  // As if these were the rows of a routed layer.
  [[nodiscard]] Routing to_parcels() const { return {slots, parcels_.size, routes_.parcel}; }
  [[nodiscard]] Routing to_parcel_slots() const {
    return {slots, parcels_.size * slots.top_k, routes_.parcel_slot};
  }

  TensorReader reader;
  Matrix x;
  Slots slots;

 private:
  template <class T>
  [[nodiscard]] T* array(const Argument& argument, DType dtype, std::int64_t size) const {
    return static_cast<T*>(reader.array(argument, dtype, size));
  }

  int ranks_;
  int capacity_;
  Extent hidden_{"H", 0};
  Extent parcels_{"P", 0};
  Routes routes_;
};

}  // namespace
}  // namespace moefuse::api

using namespace moefuse;
using namespace moefuse::api;

moefuse_status moefuse_exchange_workspace(const moefuse_exchange* job, size_t* bytes) {
  return guarded([&] {
    const ExchangeArguments arguments(required(job, "job"));
    Pass pass(arguments.batch_of_ranks());
    static_cast<void>(arguments.sorting(pass.arena()));
    required(bytes, "bytes") = pass.arena().bytes_taken();
  });
}

moefuse_status moefuse_exchange_plan(const moefuse_exchange* job, const moefuse_tensor* expert_ids,
                                     const moefuse_tensor* parcel_slots,
                                     const moefuse_tensor* loads, const moefuse_context* context) {
  return guarded([&] {
    require_rank({"expert_ids", required(expert_ids, "expert_ids")}, 2, "[T, K]");
    const ExchangeArguments arguments(required(job, "job"), *expert_ids);
    arguments.reader.check_host_ids(arguments.slots);
    Pass pass(arguments.batch_of_ranks(), required(context, "context"));
    const ExchangePlan plan =
        arguments.plan(arguments.sorting(pass.arena()), required(parcel_slots, "parcel_slots"),
                       required(loads, "loads"));

    Backend& backend = pass.begin(plan.sorted);
    backend.clear(plan.loads, sizeof(int) * kLoads * plan.ranks);
    if (plan.parcel_slots != nullptr) {
      backend.fill(plan.parcel_slots, sizeof(ParcelSlot) * arguments.parcel_slot_count(), 0xFF);
    }
    if (arguments.x) backend.address(plan);
  });
}

moefuse_status moefuse_exchange_pack(const moefuse_exchange* job, const moefuse_tensor* parcels,
                                     const moefuse_context* context) {
  return guarded([&] {
    const ExchangeArguments arguments(required(job, "job"));
    const Matrix rows = arguments.parcels(required(parcels, "parcels"));
    Pass pass(arguments.reader.batch_without_experts(), required(context, "context"));
    if (arguments.x) pass.begin().spread(arguments.to_parcels(), arguments.x, rows);
  });
}

moefuse_status moefuse_exchange_unpack(const moefuse_exchange* job, const moefuse_tensor* parcels,
                                       const moefuse_context* context) {
  return guarded([&] {
    const ExchangeArguments arguments(required(job, "job"));
    const Matrix rows = arguments.parcels(required(parcels, "parcels"));
    Pass pass(arguments.reader.batch_without_experts(), required(context, "context"));
    if (arguments.x) pass.begin().combine(arguments.to_parcels(), rows, arguments.x);
  });
}

moefuse_status moefuse_exchange_unpack_probs(const moefuse_exchange* job,
                                             const moefuse_tensor* parcel_probs,
                                             const moefuse_context* context) {
  return guarded([&] {
    const ExchangeArguments arguments(required(job, "job"));
    require_rank({"probs", job->probs}, 2, "[T, K]");
    const float* values = arguments.parcel_probs(required(parcel_probs, "parcel_probs"));
    Pass pass(arguments.reader.batch_without_experts(), required(context, "context"));
    if (!arguments.x) return;
    pass.begin().unsort(arguments.to_parcel_slots(), values, nullptr, arguments.slots.probs);
  });
}
