#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace moefuse {

enum class Fault { kValue, kType, kNoKernel, kCuda };

// The C entries turn this into a status and a message. It never crosses the C interface.
class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  [[nodiscard]] Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <class... Parts>
std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, concatenate(parts...));
}

}  // namespace moefuse
