#include "cuda/kernel_choice.hpp"

#include <gmock/gmock.h>

namespace moefuse::cuda {
namespace {

TEST(KernelChoice, HopperGetsItsKernels) {
  EXPECT_EQ(choose_kernels("H100", 9, 0).kernels, "sm90");
}

TEST(KernelChoice, OlderAndNewerChipsGetAReason) {
  for (const int major : {7, 8, 10, 12}) {
    const DeviceReport report = choose_kernels("Some GPU", major, 0);
    EXPECT_EQ(report.kernels, "");
    EXPECT_THAT([&] { refuse_device(3, report); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(
                    concatenate("cuda:3: Some GPU has compute capability ", major, ".0"))));
  }
}

}  // namespace
}  // namespace moefuse::cuda
