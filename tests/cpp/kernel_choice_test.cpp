#include "cuda/kernel_choice.hpp"

#include <gmock/gmock.h>

#include <utility>

namespace moefuse::cuda {
namespace {

using testing::HasSubstr;

TEST(KernelChoice, HopperGetsItsOwnKernelsUnlessThePortableOnesAreForced) {
  EXPECT_EQ(choose_kernels("H100", 9, 0, false).kernels, "sm90");
  const DeviceReport forced = choose_kernels("H100", 9, 0, true);
  EXPECT_EQ(forced.kernels, "sm80");
  EXPECT_THAT(forced.reason, HasSubstr("forced"));
}

TEST(KernelChoice, EveryOtherChipFromAmpereOnGetsThePortableOnes) {
  for (const auto& [major, minor] : {std::pair{8, 0}, {8, 6}, {8, 9}, {10, 0}, {12, 1}, {13, 0}}) {
    const DeviceReport report = choose_kernels("Some GPU", major, minor, false);
    EXPECT_EQ(report.kernels, "sm80");
    EXPECT_EQ(report.reason, choose_kernels("Some GPU", major, minor, true).reason);
  }
}

TEST(KernelChoice, AnOlderChipGetsAReason) {
  const DeviceReport report = choose_kernels("T4", 7, 5, true);
  EXPECT_EQ(report.kernels, "");
  EXPECT_THAT([&] { refuse_device(3, report); },
              testing::ThrowsMessage<Error>(HasSubstr("cuda:3: T4 has compute capability 7.5")));
}

}  // namespace
}  // namespace moefuse::cuda
