// Fits a grouped MLP to random targets by gradient descent, in bfloat16, with no Python. It runs on
// GPU 0 if moefuse has kernels for it, and otherwise on the CPU.
#include <moefuse/moefuse.h>

#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <iostream>
#include <memory>
#include <print>
#include <random>
#include <stdexcept>
#include <valarray>
#include <vector>

namespace {

using Values = std::valarray<float>;

constexpr std::int64_t kExperts = 4;
constexpr std::int64_t kRows = 300;
constexpr std::int64_t kHidden = 128;
constexpr std::int64_t kExpertSize = 64;
constexpr int kSteps = 20;
constexpr float kLearningRate = 0.001F;

void check(moefuse_status status) {
  if (status != MOEFUSE_OK) throw std::runtime_error(moefuse_last_error());
}

// Where the layer runs.
class Device {
 public:
  Device() {
#ifdef WITH_CUDA
    check(moefuse_describe_device(0, &report_));
    if (*report_.kernels != '\0') number_ = 0;
#endif
    check(moefuse_describe_device(number_, &report_));
  }

  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] const moefuse_device_report& report() const { return report_; }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const {
#ifdef WITH_CUDA
    if (number_ != MOEFUSE_CPU) {
      void* data = nullptr;
      check_cuda(cudaMalloc(&data, bytes));
      return {data, cudaFree};
    }
#endif
    return {std::malloc(bytes), std::free};
  }

  // To or from the host. On a GPU it waits for the passes queued in the default stream.
  void copy(void* target, const void* source, std::size_t bytes) const {
#ifdef WITH_CUDA
    if (number_ != MOEFUSE_CPU) {
      check_cuda(cudaMemcpy(target, source, bytes, cudaMemcpyDefault));
      return;
    }
#endif
    std::memcpy(target, source, bytes);
  }

 private:
#ifdef WITH_CUDA
  static void check_cuda(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  }
#endif

  int number_ = MOEFUSE_CPU;
  moefuse_device_report report_{};
};

// A contiguous tensor of bfloat16, which is the upper half of a float.
class Tensor {
 public:
  Tensor(const Device& device, const std::vector<std::int64_t>& shape) : device_(device) {
    view_.dtype = MOEFUSE_BFLOAT16;
    view_.device = device.number();
    view_.rank = static_cast<std::int64_t>(shape.size());
    for (auto dimension = shape.size(); dimension-- > 0;) {
      view_.shape[dimension] = shape[dimension];
      view_.strides[dimension] = size_;
      size_ *= shape[dimension];
    }
    memory_ = device.allocate(bytes());
    view_.data = memory_.get();
  }

  [[nodiscard]] const moefuse_tensor& view() const { return view_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  [[nodiscard]] Values read() const {
    std::vector<std::uint16_t> halves(size_);
    device_.copy(halves.data(), view_.data, bytes());
    Values values(size_);
    for (std::int64_t i = 0; i < size_; ++i) {
      values[i] = std::bit_cast<float>(std::uint32_t{halves[i]} << 16);
    }
    return values;
  }

  void write(const Values& values) const {
    std::vector<std::uint16_t> halves(size_);
    for (std::int64_t i = 0; i < size_; ++i) {
      const auto bits = std::bit_cast<std::uint32_t>(values[i]);
      halves[i] = static_cast<std::uint16_t>((bits + 0x8000) >> 16);
    }
    device_.copy(view_.data, halves.data(), bytes());
  }

 private:
  [[nodiscard]] std::size_t bytes() const { return size_ * sizeof(std::uint16_t); }

  const Device& device_;
  moefuse_tensor view_{};
  std::int64_t size_ = 1;
  std::shared_ptr<void> memory_;
};

// Returns whether the loss fell by half.
bool train(const Device& device) {
  const Tensor x(device, {kRows, kHidden});
  const Tensor z(device, {kRows, 2 * kExpertSize});
  const Tensor y(device, {kRows, kHidden});
  const Tensor dy(device, {kRows, kHidden});
  const Tensor w1(device, {kExperts, 2 * kExpertSize, kHidden});
  const Tensor dw1(device, {kExperts, 2 * kExpertSize, kHidden});
  const Tensor w2(device, {kExperts, kHidden, kExpertSize});
  const Tensor dw2(device, {kExperts, kHidden, kExpertSize});
  std::array<std::int32_t, kExperts> counts{101, 0, 130, 69};

  // Whatever stays zeroed is absent: probs, the biases, and every gradient but two.
  moefuse_mlp layer{};
  layer.x = x.view();
  layer.w1 = w1.view();
  layer.w2 = w2.view();
  layer.counts = {counts.data(), MOEFUSE_INT32, MOEFUSE_CPU, 1, {kExperts}, {1}};
  layer.activation.kind = MOEFUSE_SWIGLU;
  moefuse_mlp_gradients gradients{};
  gradients.w1 = dw1.view();
  gradients.w2 = dw2.view();

  std::size_t forward_bytes = 0;
  std::size_t backward_bytes = 0;
  check(moefuse_mlp_forward_workspace(&layer, &forward_bytes));
  check(moefuse_mlp_backward_workspace(&layer, &gradients, &backward_bytes));
  moefuse_context context{};
  context.workspace_bytes = std::max(forward_bytes, backward_bytes);
  const std::shared_ptr<void> workspace = device.allocate(context.workspace_bytes);
  context.workspace = workspace.get();

  std::mt19937 generator;
  const auto normal_like = [&](const Tensor& tensor, float deviation) {
    std::normal_distribution<float> draw(0, deviation);
    Values values(tensor.size());
    for (float& value : values) value = draw(generator);
    return values;
  };
  x.write(normal_like(x, 1));
  w1.write(normal_like(w1, 0.1F));
  w2.write(normal_like(w2, 0.1F));
  const Values target = normal_like(y, 1);

  std::array<float, kSteps> losses{};
  for (float& loss : losses) {
    check(moefuse_mlp_forward(&layer, &y.view(), &z.view(), &context));
    const Values error = y.read() - target;
    dy.write(error);
    check(moefuse_mlp_backward(&layer, &dy.view(), &z.view(), &gradients, &context));
    w1.write(w1.read() - kLearningRate * dw1.read());
    w2.write(w2.read() - kLearningRate * dw2.read());

    loss = (error * error).sum() / static_cast<float>(error.size());
    std::println("mean squared error {:.4f}", loss);
  }
  return losses.back() < losses.front() / 2;
}

}  // namespace

int main() {
  try {
    const Device device;
    std::println("moefuse {} on {}, {} kernels", moefuse_version(), device.report().name,
                 device.report().kernels);
    return train(device) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
