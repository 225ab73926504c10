#pragma once

#include <memory>

#include "core/arena.hpp"
#include "core/views.hpp"
#include "cuda/runtime.hpp"
#include "layers/backend.hpp"

namespace moefuse::cuda::sm90 {

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, const Queue& queue);

}  // namespace moefuse::cuda::sm90
