// The layouts that moefuse.h promises for an exchange, on a case small enough to write out.
#include <gmock/gmock.h>
#include <moefuse/moefuse.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::int64_t kTokens = 3;
constexpr std::int64_t kTopK = 3;
constexpr std::int64_t kWidth = 8;
constexpr std::int64_t kRanks = 2;
constexpr float kUnwritten = -7;

template <class T>
moefuse_tensor vector_of(std::vector<T>& values, moefuse_dtype dtype = MOEFUSE_INT32) {
  return {values.data(), dtype,  MOEFUSE_CPU, 1, {static_cast<std::int64_t>(values.size())},
          {1},           nullptr};
}

template <class T>
moefuse_tensor matrix_of(std::vector<T>& values, moefuse_dtype dtype, std::int64_t columns) {
  const std::int64_t rows = static_cast<std::int64_t>(values.size()) / columns;
  return {values.data(), dtype, MOEFUSE_CPU, 2, {rows, columns}, {columns, 1}, nullptr};
}

template <class T>
std::vector<T> every(std::size_t step, const std::vector<T>& values) {
  std::vector<T> taken;
  for (std::size_t index = 0; index < values.size(); index += step) taken.push_back(values[index]);
  return taken;
}

// Rank 0 has experts 0 and 1, and rank 1 has 2 and 3. Token t is all t + 1.
class Exchange : public testing::Test {
 protected:
  Exchange() {
    for (const float value : {1.0F, 2.0F, 3.0F}) x.insert(x.end(), kWidth, value);
    job = {matrix_of(x, MOEFUSE_FLOAT32, kWidth), {}, vector_of(routes), kTopK, 4, kRanks, 0};
  }

  moefuse_status plan(std::int64_t room) {
    slots.resize(room * kTopK * 2);
    parcels.assign(room * kWidth, kUnwritten);
    const moefuse_status status = moefuse_exchange_workspace(&job, &context.workspace_bytes);
    if (status != MOEFUSE_OK) return status;
    workspace.resize(context.workspace_bytes);
    context.workspace = workspace.data();
    const moefuse_tensor ids_view = matrix_of(ids, MOEFUSE_INT32, kTopK);
    const moefuse_tensor slots_view = vector_of(slots);
    const moefuse_tensor loads_view = vector_of(loads);
    return moefuse_exchange_plan(&job, &ids_view, &slots_view, &loads_view, &context);
  }

  void go_there_and_back() {
    const moefuse_tensor view = matrix_of(parcels, MOEFUSE_FLOAT32, kWidth);
    ASSERT_EQ(moefuse_exchange_pack(&job, &view, &context), MOEFUSE_OK);
    ASSERT_EQ(moefuse_exchange_unpack(&job, &view, &context), MOEFUSE_OK);
  }

  std::vector<std::int32_t> ids{3, 0, 2, /**/ -1, 4, 2, /**/ 1, 1, 3};
  std::vector<float> x;
  std::vector<float> parcels;
  std::vector<std::int32_t> routes = std::vector<std::int32_t>(2 * kTokens * kTopK);
  std::vector<std::int32_t> loads = std::vector<std::int32_t>(3 * kRanks, 99);
  std::vector<std::int32_t> slots;
  std::vector<char> workspace;
  moefuse_exchange job{};
  moefuse_context context{};
};

TEST_F(Exchange, WithoutACapacityParcelsHaveNoGaps) {
  ASSERT_EQ(plan(kTokens * kRanks), MOEFUSE_OK);
  go_there_and_back();
  EXPECT_THAT(loads, ElementsAre(2, 3, 3, 4, 0, 0));
  EXPECT_THAT(every(kWidth, parcels), ElementsAre(1, 3, 1, 2, 3, kUnwritten));
  EXPECT_THAT(every(2, slots), ElementsAre(-1, 0, -1, /**/ 1, 1, -1, /**/ 1, -1, 0, /**/ -1, -1, 0,
                                           /**/ -1, -1, 1, /**/ -1, -1, -1));
  EXPECT_THAT(every(kWidth, x), ElementsAre(2, 2, 6));
}

TEST_F(Exchange, WithACapacityLaterTokensStayBehind) {
  job.capacity = 2;
  ASSERT_EQ(plan(kRanks * job.capacity), MOEFUSE_OK);
  go_there_and_back();
  EXPECT_THAT(loads, ElementsAre(2, 3, 3, 3, 0, 1));
  EXPECT_THAT(every(kWidth, parcels), ElementsAre(1, 3, 1, 2));
  EXPECT_THAT(every(kWidth, x), ElementsAre(2, 2, 3));

  std::vector<float> of_parcels{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  std::vector<float> of_tokens(kTokens * kTopK, kUnwritten);
  job.probs = matrix_of(of_tokens, MOEFUSE_FLOAT32, kTopK);
  const moefuse_tensor view = vector_of(of_parcels, MOEFUSE_FLOAT32);
  ASSERT_EQ(moefuse_exchange_unpack_probs(&job, &view, &context), MOEFUSE_OK);
  EXPECT_THAT(of_tokens, ElementsAre(7, 2, 9, /**/ 0, 0, 12, /**/ 4, 5, 0));
}

TEST_F(Exchange, RefusesTooLittleRoom) {
  EXPECT_EQ(plan(5), MOEFUSE_BAD_VALUE);
  EXPECT_THAT(moefuse_last_error(), HasSubstr("parcel_slots: expected 36 contiguous values"));
}

TEST_F(Exchange, RefusesExpertsThatDoNotDivide) {
  job.experts = 5;
  EXPECT_EQ(plan(6), MOEFUSE_BAD_VALUE);
  EXPECT_THAT(moefuse_last_error(), HasSubstr("experts: expected a positive multiple of the 2"));
}

}  // namespace
