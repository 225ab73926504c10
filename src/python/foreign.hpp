// The little that is needed of two fixed binary interfaces. Declaring it here keeps the headers of
// Python and PyTorch out of the build, and no layout of a Python object is assumed.
#pragma once

#include <cstddef>
#include <cstdint>

// ---- CPython's stable ABI, as of 3.10. The interpreter that loads the library supplies these.
// ----

extern "C" {
struct PyObject;

struct PyMethodDef {
  static constexpr int kFastCall = 0x80;

  const char* name;
  PyObject* (*call)(PyObject* self, PyObject* const* arguments, std::ptrdiff_t count);
  int convention;
  const char* documentation;
};

extern PyObject _Py_NoneStruct;  // NOLINT(bugprone-reserved-identifier)
extern PyObject PyBytes_Type;
extern PyObject PyList_Type;
extern PyObject* PyExc_BufferError;

void Py_DecRef(PyObject* object);
char* PyBytes_AsString(PyObject* bytes);
PyObject* PyBytes_FromStringAndSize(const char* data, std::ptrdiff_t size);
std::ptrdiff_t PyBytes_Size(PyObject* bytes);
void* PyCapsule_GetPointer(PyObject* capsule, const char* name);
PyObject* PyCFunction_NewEx(PyMethodDef* method, PyObject* self, PyObject* module);
void PyErr_SetString(PyObject* type, const char* message);
PyObject* PyList_GetItem(PyObject* list, std::ptrdiff_t index);
std::ptrdiff_t PyList_Size(PyObject* list);
PyObject* PyObject_Type(PyObject* object);
}

// ---- DLPack's C exchange API, major version 1 ----

namespace moefuse::dlpack {

constexpr std::uint32_t kMajorVersion = 1;
constexpr const char* kCapsuleName = "dlpack_exchange_api";

enum DeviceKind : std::int32_t { kCpu = 1, kCuda = 2, kPinned = 3 };
enum NumberKind : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kE4M3 = 10 };

struct Tensor {
  char* data;
  DeviceKind device_kind;
  std::int32_t device_number;
  std::int32_t rank;
  NumberKind number_kind;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const Exchange* older;
  void* for_owning_tensors[3];
  // Neither copies nor synchronises. Nonzero means that a Python exception is set. May be null.
  int (*borrow)(PyObject* tensor, Tensor* view);
};

}  // namespace moefuse::dlpack
