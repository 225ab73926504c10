// The C interface on the CPU, as a caller without PyTorch meets it. The Python suite holds the
// numerical tests; these cover what Python never passes.
#include <gmock/gmock.h>
#include <moefuse/moefuse.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

using testing::Each;
using testing::FloatNear;
using testing::HasSubstr;
using testing::IsNan;

constexpr float kUnwritten = std::numeric_limits<float>::quiet_NaN();
constexpr std::int64_t kExperts = 3;
constexpr std::int64_t kRows = 6;
constexpr std::int64_t kWidth = 8;  // both H and F

// A contiguous FP32 tensor with one value throughout.
class Filled {
 public:
  Filled(const std::vector<std::int64_t>& shape, float value) {
    view.rank = static_cast<std::int64_t>(shape.size());
    std::int64_t size = 1;
    for (auto dimension = shape.size(); dimension-- > 0;) {
      view.shape[dimension] = shape[dimension];
      view.strides[dimension] = size;
      size *= shape[dimension];
    }
    values.assign(size, value);
    view.data = values.data();
  }
  Filled(const Filled&) = delete;
  Filled& operator=(const Filled&) = delete;

  // Everything under one index of the first dimension.
  [[nodiscard]] std::vector<float> operator[](std::int64_t index) const {
    const auto begin = values.begin() + index * view.strides[0];
    return {begin, begin + view.strides[0]};
  }

  std::vector<float> values;
  moefuse_tensor view{nullptr, MOEFUSE_FLOAT32, MOEFUSE_CPU, 0, {}, {}, nullptr};
};

auto all_near(float value) { return Each(FloatNear(value, 1e-5F * std::abs(value))); }

// Three experts with 2, 0 and 3 rows, and one spare row. Every entry of z is 2.
class Interface : public testing::Test {
 protected:
  Interface() {
    mlp.x = linear.x = x.view;
    mlp.counts =
        linear.counts = {counts.data(), MOEFUSE_INT32, MOEFUSE_CPU, 1, {kExperts}, {1}, nullptr};
    mlp.w1 = w1.view;
    mlp.w2 = linear.w = w2.view;
    mlp.probs = probs.view;
  }

  moefuse_status forward() { return moefuse_mlp_forward(&mlp, &y.view, &z.view, &context); }

  void expect_refusal(moefuse_status expected, const std::string& message) {
    EXPECT_EQ(forward(), expected);
    EXPECT_THAT(moefuse_last_error(), HasSubstr(message));
    EXPECT_THAT(y.values, Each(IsNan()));
    EXPECT_THAT(z.values, Each(IsNan()));
  }

  std::array<std::int32_t, kExperts> counts{2, 0, 3};
  Filled x{{kRows, kWidth}, 1};
  Filled w1{{kExperts, 2 * kWidth, kWidth}, 0.25F};
  Filled w2{{kExperts, kWidth, kWidth}, 0.5F};
  Filled probs{{kRows}, 3};
  Filled y{{kRows, kWidth}, kUnwritten};
  Filled z{{kRows, 2 * kWidth}, kUnwritten};
  Filled dy{{kRows, kWidth}, 1};
  Filled dx{{kRows, kWidth}, kUnwritten};
  Filled dw2{{kExperts, kWidth, kWidth}, kUnwritten};
  std::vector<float> workspace = std::vector<float>(4096, kUnwritten);
  moefuse_context context{workspace.data(), workspace.size() * sizeof(float), nullptr, 0};
  moefuse_linear linear{};
  moefuse_mlp mlp{};
};

TEST_F(Interface, LinearStep) {
  ASSERT_EQ(moefuse_linear_workspace(&linear, &context.workspace_bytes), MOEFUSE_OK);
  ASSERT_EQ(moefuse_linear_forward(&linear, &y.view, &context), MOEFUSE_OK);
  const moefuse_linear_gradients gradients{dx.view, dw2.view, {}, {}, {}};
  ASSERT_EQ(moefuse_linear_backward(&linear, &dy.view, &gradients, &context), MOEFUSE_OK);

  for (int row = 0; row < kRows; ++row) {
    EXPECT_THAT(y[row], Each(row < 5 ? 4 : 0));
    EXPECT_THAT(dx[row], Each(row < 5 ? 4 : 0));
  }
  for (int expert = 0; expert < kExperts; ++expert) EXPECT_THAT(dw2[expert], Each(counts[expert]));
}

class Routed : public Interface {
 protected:
  static constexpr std::int64_t kTopK = 2;

  Routed() {
    moe.experts = mlp;
    moe.experts.counts = moe.experts.probs = {};
    moe.expert_ids = {ids.data(),     MOEFUSE_INT32, MOEFUSE_CPU, 2,
                      {kRows, kTopK}, {kTopK, 1},    nullptr};
  }

  void expect_routed_refusal(const std::string& message) {
    EXPECT_EQ(moefuse_moe_forward(&moe, &y.view, &kept.view, &context), MOEFUSE_BAD_VALUE);
    EXPECT_THAT(moefuse_last_error(), HasSubstr(message));
    EXPECT_THAT(y.values, Each(IsNan()));
  }

  std::array<std::int32_t, kRows * kTopK> ids{2, 0, 0, 0, -1, 2, 3, -1, 0, 3, 2, 2};
  std::array<float, kRows> live_slots{2, 2, 1, 0, 1, 2};
  Filled kept{{kRows * kTopK, 2 * kWidth}, kUnwritten};
  moefuse_moe moe{};
};

TEST_F(Routed, StepInAnExactWorkspace) {
  ASSERT_EQ(moefuse_moe_forward_workspace(&moe, &context.workspace_bytes), MOEFUSE_OK);
  ASSERT_EQ(moefuse_moe_forward(&moe, &y.view, &kept.view, &context), MOEFUSE_OK);
  moefuse_mlp_gradients gradients{};
  gradients.w2 = dw2.view;
  ASSERT_EQ(moefuse_moe_backward_workspace(&moe, &gradients, &context.workspace_bytes), MOEFUSE_OK);
  ASSERT_EQ(moefuse_moe_backward(&moe, &dy.view, &kept.view, &gradients, &context), MOEFUSE_OK);

  const float h = 4 / (1 + std::exp(-2.0F));
  for (int token = 0; token < kRows; ++token) {
    EXPECT_THAT(y[token], all_near(live_slots[token] * 4 * h));
  }
  for (int expert = 0; expert < kExperts; ++expert) {
    EXPECT_THAT(dw2[expert], all_near(expert == 1 ? 0 : 4 * h));
  }
}

TEST_F(Routed, SkipsTheLastExpertsLastSlotsBeyondItsCapacity) {
  kept.view.shape[0] = moe.slot_capacity = 5;
  ASSERT_EQ(moefuse_moe_forward(&moe, &y.view, &kept.view, &context), MOEFUSE_OK);
  const float h = 4 / (1 + std::exp(-2.0F));
  live_slots = {2, 2, 0, 0, 1, 0};
  for (int token = 0; token < kRows; ++token) {
    EXPECT_THAT(y[token], all_near(live_slots[token] * 4 * h));
  }
  EXPECT_THAT(kept[5], Each(IsNan()));
}

TEST_F(Routed, RefusesWhatOnlySortedRowsHave) {
  moe.experts.counts = mlp.counts;
  expect_routed_refusal("counts: expected none in a routed layer");
}

TEST_F(Routed, RefusesABadIdBeforeWritingAnything) {
  ids.back() = 4;
  expect_routed_refusal("expert_ids[5, 1]: expected 0 to 2, or -1 or 3 to skip the slot, got 4");
}

class UnderARecipe : public Interface {
 protected:
  static constexpr std::int64_t kWide = 32;

  UnderARecipe() {
    linear.x = rows.view;
    linear.w = w.view;
    gradients.w = dw.view;
  }

  moefuse_status backward() {
    moefuse_linear_backward_workspace(&linear, &gradients, &context.workspace_bytes);
    workspace.assign(context.workspace_bytes / sizeof(float), kUnwritten);
    context.workspace = workspace.data();
    return moefuse_linear_backward(&linear, &rows.view, &gradients, &context);
  }

  Filled rows{{kRows, kWide}, 3};
  Filled w{{kExperts, kWide, kWide}, 0.5F};
  Filled dw{{kExperts, kWide, kWide}, kUnwritten};
  moefuse_linear_gradients gradients{};
};

TEST_F(UnderARecipe, ABackwardPassQuantizesXIfNoBlocksWereKept) {
  for (const int kind : {MOEFUSE_FP8_BLOCK, MOEFUSE_MXFP8, MOEFUSE_NVFP4}) {
    linear.recipe = {kind, 0, /*no_hadamard=*/1, /*no_stochastic_rounding=*/1};
    std::ranges::fill(dw.values, kUnwritten);
    ASSERT_EQ(backward(), MOEFUSE_OK);
    for (int expert = 0; expert < kExperts; ++expert) {
      EXPECT_THAT(dw[expert], all_near(9.0F * static_cast<float>(counts[expert])));
    }
  }
}

TEST_F(UnderARecipe, WhatItLacksIsNamed) {
  linear.recipe.kind = MOEFUSE_FP8_BLOCK;
  EXPECT_EQ(moefuse_linear_backward(&linear, &rows.view, &gradients, &context), MOEFUSE_BAD_VALUE);
  EXPECT_THAT(moefuse_last_error(), HasSubstr("workspace: expected"));
  linear.recipe.kind = MOEFUSE_NVFP4;
  EXPECT_EQ(backward(), MOEFUSE_BAD_VALUE);
  EXPECT_THAT(moefuse_last_error(), HasSubstr("random_key: expected a tensor"));
  linear.recipe.kind = 4;
  EXPECT_EQ(backward(), MOEFUSE_BAD_VALUE);
  EXPECT_THAT(moefuse_last_error(), HasSubstr("recipe: expected a moefuse_recipe_kind, got 4"));
}

TEST_F(UnderARecipe, EachExpertsMxfp8ScalesMayLieAnywhere) {
  std::vector<std::uint8_t> ones(kExperts * kWide * kWide, 0x38);
  std::vector<std::uint8_t> twos(512, 128);
  std::vector<std::uint8_t> halves(512, 126);
  const std::array<void*, kExperts> scales{twos.data(), twos.data(), halves.data()};
  linear.recipe.kind = MOEFUSE_MXFP8;
  linear.w.data = ones.data();
  linear.w.dtype = MOEFUSE_FLOAT8_E4M3;
  linear.w_scales = {nullptr,   MOEFUSE_UINT8, MOEFUSE_CPU, 3, {kExperts, 128, 4},
                     {0, 4, 1}, scales.data()};
  const Filled gradient({kRows, kWide}, kUnwritten);
  gradients.x = gradient.view;
  ASSERT_EQ(backward(), MOEFUSE_OK);
  EXPECT_THAT(gradient[0], Each(3 * kWide * 2));
  EXPECT_THAT(gradient[4], Each(3 * kWide / 2));
}

TEST_F(Interface, MlpStep) {
  const Filled dprobs({kRows}, kUnwritten);
  moefuse_mlp_gradients gradients{};
  gradients.x = dx.view;
  gradients.w2 = dw2.view;
  gradients.probs = dprobs.view;
  ASSERT_EQ(forward(), MOEFUSE_OK);
  ASSERT_EQ(moefuse_mlp_backward(&mlp, &dy.view, &z.view, &gradients, &context), MOEFUSE_OK);

  const float sigmoid = 1 / (1 + std::exp(-2.0F));
  const float f = 4 * sigmoid;
  const float slopes = 2 * sigmoid * (1 + 2 * (1 - sigmoid)) + 2 * sigmoid;  // by gate and by up
  EXPECT_THAT(z[4], Each(2));
  EXPECT_THAT(y[4], all_near(4 * 3 * f));
  EXPECT_THAT(dx[4], all_near(2 * 4 * 3 * slopes));
  EXPECT_THAT(dprobs[4], all_near(8 * 4 * f));
  EXPECT_THAT(dw2[2], all_near(3 * 3 * f));
  for (const auto& nothing : {z[5], y[5], dx[5], dprobs[5], dw2[1]}) EXPECT_THAT(nothing, Each(0));
}

TEST_F(Interface, DiscreteWeightsAreReadThroughTheirAddresses) {
  const Filled ones({kWidth, kWidth}, 1);
  std::array<void*, kExperts> addresses{ones.view.data, ones.view.data, w2.view.data};
  linear.w.data = nullptr;
  linear.w.experts = addresses.data();
  ASSERT_EQ(moefuse_linear_forward(&linear, &y.view, &context), MOEFUSE_OK);
  EXPECT_THAT(y[1], Each(8));
  EXPECT_THAT(y[2], Each(4));

  moefuse_linear_gradients gradients{};
  gradients.w = linear.w;
  EXPECT_EQ(moefuse_linear_backward(&linear, &dy.view, &gradients, &context), MOEFUSE_BAD_VALUE);
  EXPECT_THAT(moefuse_last_error(), HasSubstr("gradient of w: expected a matrix for each expert"));
  addresses[1] = nullptr;
  EXPECT_EQ(moefuse_linear_forward(&linear, &y.view, &context), MOEFUSE_BAD_VALUE);
  EXPECT_THAT(moefuse_last_error(), HasSubstr("w: expected data aligned to 16 bytes"));
}

TEST_F(Interface, AWeightGradientLaterFromWhatBackwardLeft) {
  const Filled h({kRows, kWidth}, kUnwritten);
  moefuse_mlp_gradients gradients{};
  gradients.h = h.view;
  ASSERT_EQ(forward(), MOEFUSE_OK);
  ASSERT_EQ(moefuse_mlp_backward(&mlp, &dy.view, &z.view, &gradients, &context), MOEFUSE_OK);
  EXPECT_THAT(h[5], Each(0));

  moefuse_weight_gradient later{h.view, dy.view, mlp.counts, dw2.view, 0, {}};
  ASSERT_EQ(moefuse_weight_gradient_workspace(&later, &context.workspace_bytes), MOEFUSE_OK);
  ASSERT_EQ(moefuse_weight_gradient_run(&later, &context), MOEFUSE_OK);
  later.accumulate = 1;
  ASSERT_EQ(moefuse_weight_gradient_run(&later, &context), MOEFUSE_OK);
  EXPECT_THAT(dw2[2], all_near(2 * 3 * h[4][0]));
  EXPECT_THAT(dw2[1], Each(0));
}

TEST_F(Interface, AnActivationAloneNeedsNoWorkspace) {
  const moefuse_scaled_activation layer{x.view, probs.view, {MOEFUSE_RELU2, 0, 0, 0, 0}};
  const moefuse_scaled_activation_gradients gradients{dx.view, {}};
  context = {};
  ASSERT_EQ(moefuse_scaled_activation_check(&layer), MOEFUSE_OK);
  ASSERT_EQ(moefuse_scaled_activation_forward(&layer, &y.view, &context), MOEFUSE_OK);
  ASSERT_EQ(moefuse_scaled_activation_backward(&layer, &dy.view, &gradients, &context), MOEFUSE_OK);
  EXPECT_THAT(y.values, Each(3));
  EXPECT_THAT(dx.values, Each(6));
}

TEST_F(Interface, RefusesGateAndUpOfDifferentStrides) {
  mlp.w1 = mlp.w1_up = w2.view;
  std::swap(mlp.w1_up.strides[1], mlp.w1_up.strides[2]);
  expect_refusal(MOEFUSE_BAD_VALUE, "w1_up: expected the last two strides of w1, 8 and 1, got 1");
}

TEST_F(Interface, RefusesAddressesForWhatIsNoWeight) {
  const std::array<void*, kRows> addresses{};
  mlp.x.experts = addresses.data();
  expect_refusal(MOEFUSE_BAD_VALUE, "x: expected null experts");
}

TEST_F(Interface, RefusesAnInterleaveWithoutAGate) {
  mlp.w1 = w2.view;
  mlp.activation = {MOEFUSE_RELU2, 1, 0, 0, 0};
  expect_refusal(MOEFUSE_BAD_VALUE, "activation: expected no interleave without a gate, got 1");
}

TEST_F(Interface, ForwardNeedsNoZButBackwardDoes) {
  EXPECT_EQ(moefuse_mlp_forward(&mlp, &y.view, nullptr, &context), MOEFUSE_OK);
  moefuse_mlp_gradients gradients{};
  gradients.x = dx.view;
  EXPECT_EQ(moefuse_mlp_backward(&mlp, &dy.view, nullptr, &gradients, &context), MOEFUSE_BAD_VALUE);
  EXPECT_STREQ(moefuse_last_error(), "z: expected shape [R, 2F], got no tensor");
}

TEST_F(Interface, AStridedResultKeepsItsGaps) {
  Filled wide({kRows, 2 * kWidth}, -1);
  wide.view.shape[1] = kWidth;
  ASSERT_EQ(moefuse_linear_forward(&linear, &wide.view, &context), MOEFUSE_OK);
  for (std::int64_t i = 0; i < kRows * 2 * kWidth; ++i) {
    EXPECT_EQ(wide.values[i] == -1, i % (2 * kWidth) >= kWidth) << i;
  }
}

TEST_F(Interface, TheQueriedWorkspaceIsEnoughAndNoMore) {
  ASSERT_EQ(moefuse_mlp_forward_workspace(&mlp, &context.workspace_bytes), MOEFUSE_OK);
  --context.workspace_bytes;
  expect_refusal(MOEFUSE_BAD_VALUE, "workspace: expected");
  ++context.workspace_bytes;
  ASSERT_EQ(forward(), MOEFUSE_OK);
  workspace.erase(workspace.begin(),
                  workspace.begin() + static_cast<int>(context.workspace_bytes / sizeof(float)));
  EXPECT_THAT(workspace, Each(IsNan()));
}

TEST_F(Interface, RefusesAMisalignedWorkspace) {
  context.workspace = &workspace[1];
  expect_refusal(MOEFUSE_BAD_VALUE, "workspace: expected data aligned to 16 bytes");
}

TEST_F(Interface, RefusesMisalignedData) {
  mlp.w2.data = &w2.values[1];
  expect_refusal(MOEFUSE_BAD_VALUE, "w2: expected data aligned to 16 bytes");
}

TEST_F(Interface, RefusesOverlappingRows) {
  mlp.x.strides[0] = 0;
  expect_refusal(MOEFUSE_BAD_VALUE, "x: expected stride 0 to be a multiple of 8 from 8");
}

TEST_F(Interface, RefusesAnUnknownType) {
  mlp.w1.dtype = 99;
  expect_refusal(MOEFUSE_BAD_TYPE, "w1: expected a moefuse_dtype, got 99");
}

TEST_F(Interface, RefusesAnUnknownActivation) {
  mlp.activation.kind = 99;
  expect_refusal(MOEFUSE_BAD_VALUE, "activation: expected a moefuse_activation_kind, got 99");
}

TEST_F(Interface, RefusesMixedDevices) {
  mlp.probs.device = 0;
  expect_refusal(MOEFUSE_BAD_VALUE, "probs: expected device cpu, as x, got cuda:0");
}

TEST_F(Interface, RefusesCountsBeyondTheRowsAndThenStillWorks) {
  counts[1] = 2;
  expect_refusal(MOEFUSE_BAD_VALUE, "counts: expected a sum of at most 6 (the rows of x), got 7");
  counts[1] = 1;
  EXPECT_EQ(forward(), MOEFUSE_OK);
}

TEST_F(Interface, RefusesNullPointers) {
  EXPECT_EQ(moefuse_mlp_forward(nullptr, &y.view, nullptr, &context), MOEFUSE_BAD_VALUE);
  EXPECT_EQ(moefuse_mlp_forward(&mlp, nullptr, nullptr, &context), MOEFUSE_BAD_VALUE);
  EXPECT_EQ(moefuse_mlp_forward(&mlp, &y.view, nullptr, nullptr), MOEFUSE_BAD_VALUE);
  EXPECT_EQ(moefuse_linear_workspace(&linear, nullptr), MOEFUSE_BAD_VALUE);
  EXPECT_STREQ(moefuse_last_error(), "bytes: expected a pointer, got null");
}

TEST_F(Interface, RefusesAGradientWithoutItsInput) {
  moefuse_linear_gradients gradients{};
  gradients.bias_scale = probs.view;
  EXPECT_EQ(moefuse_linear_backward(&linear, &dy.view, &gradients, &context), MOEFUSE_BAD_VALUE);
  EXPECT_THAT(moefuse_last_error(), HasSubstr("as bias_scale is absent"));
}

TEST_F(Interface, RefusesADeviceWithoutKernels) {
  constexpr int kNoSuchGpu = 1000;
  for (moefuse_tensor* tensor : {&linear.x, &linear.w}) {
    tensor->device = kNoSuchGpu;
    tensor->dtype = MOEFUSE_BFLOAT16;
  }
  moefuse_device_report report{};
  ASSERT_EQ(moefuse_describe_device(kNoSuchGpu, &report), MOEFUSE_OK);
  EXPECT_STREQ(report.kernels, "");
  EXPECT_EQ(moefuse_linear_workspace(&linear, &context.workspace_bytes), MOEFUSE_NO_KERNEL);
  EXPECT_THAT(moefuse_last_error(), HasSubstr(std::string("cuda:1000: ") + report.reason));
}

TEST_F(Interface, EachThreadHasItsOwnLastError) {
  ASSERT_EQ(moefuse_linear_workspace(&linear, nullptr), MOEFUSE_BAD_VALUE);
  std::thread([] {
    EXPECT_EQ(moefuse_linear_workspace(nullptr, nullptr), MOEFUSE_BAD_VALUE);
    EXPECT_THAT(moefuse_last_error(), HasSubstr("layer"));
  }).join();
  EXPECT_THAT(moefuse_last_error(), HasSubstr("bytes"));
}

}  // namespace
