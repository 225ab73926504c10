cmake_minimum_required(VERSION 4.4)
project(moefuse VERSION 0.6.3 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "moefuse needs GCC 16 or later, and ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}. Name another in the variable CXX.")
endif()

set(MOEFUSE_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO for wherever nvcc is found")
set(MOEFUSE_GPUS 80 89 90 100 120 CACHE STRING "The compute capabilities that get machine code")
set(MOEFUSE_OPENBLAS_DIR "" CACHE PATH "A scipy-openblas32 folder to bundle, instead of the system's BLAS")
option(MOEFUSE_TESTS "Build the C++ tests and the example" OFF)
option(MOEFUSE_WERROR "Fail on compiler warnings, register spills and serialised WGMMA" OFF)
option(MOEFUSE_TRAP_ON_HANG "Make a GPU barrier wait of several seconds end in a fault" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(moefuse SHARED
  src/api/arguments.cpp
  src/api/checks.cpp
  src/api/exchange_entries.cpp
  src/api/layer_entries.cpp
  src/api/library.cpp
  src/api/quantization_arguments.cpp
  src/api/quantization_entries.cpp
  src/api/quantized_reader.cpp
  src/api/tensor_reader.cpp
  src/cpu/backend.cpp
  src/cpu/convert.cpp
  src/cpu/factor.cpp
  src/cpu/gemms.cpp
  src/cpu/microscale.cpp
  src/cpu/quantize.cpp
  src/cpu/routing.cpp
  src/cpu/rowwise.cpp
  src/cpu/sgemm.cpp
  src/cpu/swizzle.cpp
  src/layers/fp8_linear.cpp
  src/layers/fp8_mlp.cpp
  src/layers/fp8_weights.cpp
  src/layers/grouped_linear.cpp
  src/layers/grouped_mlp.cpp
  src/layers/microscaled_linear.cpp
  src/layers/microscaled_mlp.cpp
  src/layers/microscaled_operands.cpp
  src/layers/routed_mlp.cpp)
add_library(moefuse::moefuse ALIAS moefuse)
target_include_directories(moefuse
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_compile_definitions(moefuse PRIVATE MOEFUSE_VERSION="${PROJECT_VERSION}")
set(MOEFUSE_WARNINGS -Wall -Wextra -Wshadow $<$<BOOL:${MOEFUSE_WERROR}>:-Werror>)
target_compile_options(moefuse PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${MOEFUSE_WARNINGS}>")
target_link_libraries(moefuse PRIVATE OpenMP::OpenMP_CXX)

# PyTorch loads the system's C++ runtime first, which may be older than the compiler's. So that is
# static, like CUDA's. Only the C interface is exported, so neither can clash with another copy.
target_link_options(moefuse PRIVATE -static-libstdc++ -static-libgcc
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" "LINKER:--no-undefined")
set_target_properties(moefuse PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")

include(cmake/blas.cmake)
include(cmake/cuda.cmake)
include(cmake/install.cmake)
if(SKBUILD)
  include(cmake/python.cmake)
endif()

if(MOEFUSE_TESTS)
  enable_testing()
  add_subdirectory(examples/cpp)
  add_subdirectory(tests/cpp)
endif()
