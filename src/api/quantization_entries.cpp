// The C entries for quantized tensors.
#include <cstddef>
#include <vector>

#include "api/pass.hpp"
#include "api/quantization_arguments.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {
namespace {

void quantize(Backend& backend, const QuantizationArguments& arguments) {
  const MicroscaledTensor& stored = arguments.copy().stored;
  if (stored.amax != nullptr) backend.clear(stored.amax, sizeof(float) * arguments.shape.groups());
  if (arguments.fp8.tensor) {
    backend.clear(arguments.fp8.scales, arguments.fp8_scale_bytes);
    backend.quantize(arguments.fp8);
  }
  if (!arguments.microscaling.tensor) return;
  if (stored.amax != nullptr) backend.measure(arguments.microscaling);
  backend.quantize(arguments.microscaling);
  if (stored.grouped) backend.clear_spare(stored);
}

// All are FP8 block scales on one device. Only a job on its own may have counts.
std::vector<ScaleConversionArguments> read_broadcasts(const moefuse_scale_conversion* jobs,
                                                      std::size_t count) {
  std::vector<ScaleConversionArguments> all(&required(jobs, "jobs"), jobs + count);
  for (const ScaleConversionArguments& job : all) {
    if (!job.is_fp8) {
      fail(Fault::kValue, "format: expected an FP8 block format, got MXFP8 or NVFP4");
    }
    if (job.shape.grouped && count > 1) {
      fail(Fault::kValue, "counts: expected none, as there are ", count, " jobs, got a tensor");
    }
    if (job.shape.batch.device != all[0].shape.batch.device) {
      fail(Fault::kValue, "scales: expected all on device ", all[0].shape.batch.device, ", got ",
           job.shape.batch.device);
    }
  }
  return all;
}

}  // namespace
}  // namespace moefuse::api

using namespace moefuse;
using namespace moefuse::api;

moefuse_status moefuse_quantization_workspace(const moefuse_quantization* job, size_t* bytes) {
  return guarded([&] {
    const QuantizationArguments arguments(required(job, "job"), Direction::kEither);
    required(bytes, "bytes") = Pass(arguments.shape.batch).arena().bytes_taken();
  });
}

moefuse_status moefuse_quantize(const moefuse_quantization* job, const moefuse_context* context) {
  return guarded([&] {
    const QuantizationArguments arguments(required(job, "job"), Direction::kQuantize);
    Pass pass(arguments.shape.batch, required(context, "context"));
    quantize(pass.begin(), arguments);
  });
}

moefuse_status moefuse_dequantize(const moefuse_quantization* job, const moefuse_context* context) {
  return guarded([&] {
    const QuantizationArguments arguments(required(job, "job"), Direction::kDequantize);
    Pass pass(arguments.shape.batch, required(context, "context"));
    if (arguments.fp8.tensor) pass.begin().dequantize(arguments.fp8);
    if (!arguments.microscaling.tensor) return;
    const MicroscaledCopy& copy = arguments.copy();
    pass.begin().dequantize({copy.stored, arguments.microscaling.tensor}, copy.hadamard);
  });
}

moefuse_status moefuse_scale_conversion_workspace(const moefuse_scale_conversion* job,
                                                  size_t* bytes) {
  return guarded([&] {
    const ScaleConversionArguments arguments(required(job, "job"));
    required(bytes, "bytes") = Pass(arguments.shape.batch).arena().bytes_taken();
  });
}

moefuse_status moefuse_swizzle_scales(const moefuse_scale_conversion* job,
                                      const moefuse_context* context) {
  return guarded([&] {
    const ScaleConversionArguments arguments(required(job, "job"));
    if (arguments.is_fp8) fail(Fault::kValue, "format: expected MXFP8 or NVFP4, got FP8 blocks");
    Pass pass(arguments.shape.batch, required(context, "context"));
    if (arguments.target == nullptr) return;
    Backend& backend = pass.begin();
    if (arguments.shape.grouped) {
      backend.swizzle(arguments.microscaled, arguments.target, arguments.target_bytes);
    } else {
      backend.pack({arguments.microscaled, arguments.target});
    }
  });
}

moefuse_status moefuse_broadcast_scales(const moefuse_scale_conversion* jobs, size_t count,
                                        const moefuse_context* context) {
  return guarded([&] {
    if (count == 0) return;
    const std::vector<ScaleConversionArguments> all = read_broadcasts(jobs, count);
    Pass pass(all[0].shape.batch, required(context, "context"));
    std::vector<ScaleBroadcast> stacks;
    for (const ScaleConversionArguments& job : all) {
      if (job.target == nullptr) continue;
      if (job.shape.grouped) {
        pass.begin().broadcast({job.fp8_layout, job.fp8_scales, job.target}, job.target_bytes);
        return;
      }
      stacks.push_back(ScaleBroadcast::of(job.fp8_layout,
                                          job.fp8_layout.group_of_stack(0, job.shape.rows.size),
                                          job.shape.matrices.size, job.fp8_scales, job.target));
    }
    pass.begin().broadcast(stacks);
  });
}

moefuse_status moefuse_pack_weights(const moefuse_weight_packing* job,
                                    const moefuse_context* context) {
  return guarded([&] {
    const WeightPackingArguments arguments(required(job, "job"));
    Pass(arguments.batch, required(context, "context")).begin().pack(arguments.job);
  });
}
