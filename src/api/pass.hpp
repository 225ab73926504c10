// What every C entry does: check the arguments, choose a back end, lay out the workspace, and run.
#pragma once

#include <exception>
#include <memory>

#include "core/arena.hpp"
#include "core/error.hpp"
#include "layers/backend.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {

// Turns the exception in flight into a status, and into this thread's last error.
moefuse_status report_exception();

template <class Body>
moefuse_status guarded(Body body) {
  try {
    body();
    return MOEFUSE_OK;
  } catch (const std::exception&) {
    return report_exception();
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(Fault::kValue, name, ": expected a pointer, got null");
  return *pointer;
}

// A back end and the workspace that it shares with the layer. Without a context it only measures.
class Pass {
 public:
  explicit Pass(const Batch& batch, const moefuse_context& context = {});

  Arena& arena() { return arena_; }
  Backend& backend() { return *backend_; }
  [[nodiscard]] const Batch& batch() const { return backend_->batch(); }

  // Once all buffers are taken: the last check, and the first launch.
  template <class... IfRouted>
  Backend& begin(const IfRouted&... routing) {
    check_workspace();
    backend_->begin(routing...);
    return *backend_;
  }

 private:
  void check_workspace() const;

  moefuse_context context_;
  Arena arena_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace moefuse::api
