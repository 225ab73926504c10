// pack(*fields) -> bytes: a struct of moefuse.h, filled from Python objects. Python itself takes as
// long to describe a few tensors as the driver does to launch a kernel.
//
//   a tensor             its moefuse_tensor
//   a list of matrices   a discrete weight, whose table of addresses follows the struct
//   [a packed weight]    its moefuse_tensor
//   None or []           an absent tensor
//   bytes                themselves
//
// The caller keeps the tensors alive. The library judges them: this raises only for what a
// moefuse_tensor cannot express.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>

#include "moefuse/moefuse.h"
#include "python/foreign.hpp"

namespace moefuse::python {
namespace {

constexpr std::ptrdiff_t kAddressBytes = sizeof(void*);

// Unwinds to the interpreter, once its exception is set.
struct Raised : std::exception {};

[[noreturn]] void refuse(const char* message) {
  PyErr_SetString(PyExc_BufferError, message);
  throw Raised{};
}

bool has_type(PyObject* object, const PyObject& type) {
  PyObject* own = PyObject_Type(object);
  Py_DecRef(own);  // the object holds it too
  return own == &type;
}

moefuse_dtype dtype_of(const dlpack::Tensor& tensor) {
  const auto is = [&](dlpack::NumberKind kind, int bits) {
    return tensor.number_kind == kind && tensor.bits == bits && tensor.lanes == 1;
  };
  if (is(dlpack::kBFloat, 16)) return MOEFUSE_BFLOAT16;
  if (is(dlpack::kFloat, 16)) return MOEFUSE_FLOAT16;
  if (is(dlpack::kFloat, 32)) return MOEFUSE_FLOAT32;
  if (is(dlpack::kFloat, 64)) return MOEFUSE_FLOAT64;
  if (is(dlpack::kInt, 32)) return MOEFUSE_INT32;
  if (is(dlpack::kInt, 64)) return MOEFUSE_INT64;
  if (is(dlpack::kE4M3, 8)) return MOEFUSE_FLOAT8_E4M3;
  if (is(dlpack::kUInt, 8)) return MOEFUSE_UINT8;
  refuse("expected a moefuse_dtype");
}

std::int32_t device_of(const dlpack::Tensor& tensor) {
  if (tensor.device_kind == dlpack::kCuda) return tensor.device_number;
  if (tensor.device_kind == dlpack::kCpu || tensor.device_kind == dlpack::kPinned) {
    return MOEFUSE_CPU;
  }
  refuse("expected a tensor on the CPU or an NVIDIA GPU");
}

// One of too high a rank keeps that rank, by which the library refuses it.
moefuse_tensor view_of(const dlpack::Exchange& exchange, PyObject* object) {
  dlpack::Tensor tensor;
  if (exchange.borrow(object, &tensor) != 0) throw Raised{};
  moefuse_tensor view{};
  view.data = tensor.data + tensor.byte_offset;
  view.dtype = dtype_of(tensor);
  view.device = device_of(tensor);
  view.rank = tensor.rank;
  const int dimensions = std::min<int>(tensor.rank, MOEFUSE_MAX_RANK);
  std::copy_n(tensor.shape, dimensions, view.shape);
  std::copy_n(tensor.strides, dimensions, view.strides);
  return view;
}

bool are_alike(const moefuse_tensor& one, const moefuse_tensor& other) {
  return one.dtype == other.dtype && one.device == other.device && one.rank == other.rank &&
         std::equal(one.shape, one.shape + MOEFUSE_MAX_RANK, other.shape) &&
         std::equal(one.strides, one.strides + MOEFUSE_MAX_RANK, other.strides);
}

// Takes the room for its addresses from `table`.
moefuse_tensor view_of_list(const dlpack::Exchange& exchange, PyObject* list, void**& table) {
  const std::ptrdiff_t experts = PyList_Size(list);
  if (experts == 0) return {};
  const moefuse_tensor first = view_of(exchange, PyList_GetItem(list, 0));
  if (first.rank != 2 && experts == 1) return first;

  void* const* addresses = table;
  for (std::ptrdiff_t expert = 0; expert < experts; ++expert) {
    const moefuse_tensor matrix = view_of(exchange, PyList_GetItem(list, expert));
    if (matrix.rank != 2 || !are_alike(matrix, first)) refuse("expected matrices that are alike");
    *table++ = matrix.data;
  }
  return {nullptr,
          first.dtype,
          first.device,
          3,
          {experts, first.shape[0], first.shape[1]},
          {0, first.strides[0], first.strides[1]},
          addresses};
}

std::ptrdiff_t size_of_field(PyObject* field) {
  return has_type(field, PyBytes_Type) ? PyBytes_Size(field) : sizeof(moefuse_tensor);
}

void write_field(const dlpack::Exchange& exchange, PyObject* field, char* target, void**& table) {
  if (has_type(field, PyBytes_Type)) {
    std::memcpy(target, PyBytes_AsString(field), PyBytes_Size(field));
    return;
  }
  moefuse_tensor view{};
  if (has_type(field, PyList_Type)) {
    view = view_of_list(exchange, field, table);
  } else if (field != &_Py_NoneStruct) {
    view = view_of(exchange, field);
  }
  std::memcpy(target, &view, sizeof(view));
}

const dlpack::Exchange* open(PyObject* capsule) {
  return static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule, dlpack::kCapsuleName));
}

PyObject* pack(PyObject* capsule, PyObject* const* fields, std::ptrdiff_t count) {
  std::ptrdiff_t struct_bytes = 0;
  std::ptrdiff_t table_bytes = 0;
  std::for_each_n(fields, count, [&](PyObject* field) {
    struct_bytes += size_of_field(field);
    if (has_type(field, PyList_Type)) table_bytes += PyList_Size(field) * kAddressBytes;
  });
  // A bytes object never moves, so the struct can point into it.
  PyObject* packed = PyBytes_FromStringAndSize(nullptr, struct_bytes + table_bytes);
  if (packed == nullptr) return nullptr;
  char* target = PyBytes_AsString(packed);
  auto* table = reinterpret_cast<void**>(target + struct_bytes);
  const dlpack::Exchange& exchange = *open(capsule);
  try {
    std::for_each_n(fields, count, [&](PyObject* field) {
      write_field(exchange, field, target, table);
      target += size_of_field(field);
    });
  } catch (const Raised&) {
    Py_DecRef(packed);
    return nullptr;
  }
  return packed;
}

}  // namespace

// Returns pack() for the tensors of the type whose __dlpack_c_exchange_api__ is `capsule`.
extern "C" MOEFUSE_API PyObject* moefuse_make_pack(PyObject* capsule) {
  static PyMethodDef method{"pack", pack, PyMethodDef::kFastCall, nullptr};
  const dlpack::Exchange* exchange = open(capsule);
  if (exchange == nullptr) return nullptr;
  if (exchange->major_version != dlpack::kMajorVersion || exchange->borrow == nullptr) {
    PyErr_SetString(PyExc_BufferError,
                    "moefuse needs DLPack 1 tensor views, which this PyTorch lacks");
    return nullptr;
  }
  return PyCFunction_NewEx(&method, capsule, nullptr);
}

}  // namespace moefuse::python
