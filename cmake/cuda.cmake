set(oldest_cuda 12.8)

if(MOEFUSE_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit ${oldest_cuda} QUIET)
elseif(MOEFUSE_CUDA)
  find_package(CUDAToolkit ${oldest_cuda} REQUIRED)
endif()

if(NOT MOEFUSE_CUDA OR NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(WARNING "Building moefuse for the CPU only. GPU kernels need nvcc ${oldest_cuda} or later "
                  "on the PATH, and MOEFUSE_CUDA (now ${MOEFUSE_CUDA}) not OFF.")
  target_sources(moefuse PRIVATE src/cuda/absent.cpp)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
# nvcc may run on an older GCC than the one that links, and its libstdc++ must not be found first.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc/")

set(shared_kernels
  src/cuda/address_table.cu
  src/cuda/expand.cu
  src/cuda/microscale.cu
  src/cuda/plan.cu
  src/cuda/quantize.cu
  src/cuda/routing.cu
  src/cuda/rowwise.cu
  src/cuda/swizzle.cu)
set(portable_gemms
  src/cuda/sm80/narrow_gemm_bf16.cu
  src/cuda/sm80/narrow_gemm_fp16.cu
  src/cuda/sm80/row_gemm_bf16.cu
  src/cuda/sm80/row_gemm_fp16.cu
  src/cuda/sm80/weight_gemm.cu)
set(hopper_gemms
  src/cuda/sm90/activation_backward_gemm.cu
  src/cuda/sm90/activation_gemm.cu
  src/cuda/sm90/fp8_activation_backward_gemm.cu
  src/cuda/sm90/fp8_activation_gemm.cu
  src/cuda/sm90/fp8_plain_gemms.cu
  src/cuda/sm90/narrow_gemm.cu
  src/cuda/sm90/plain_gemms.cu)
target_sources(moefuse PRIVATE ${hopper_gemms} ${portable_gemms} ${shared_kernels}
  src/cuda/backend.cpp
  src/cuda/gpu_backend.cpp
  src/cuda/runtime.cpp
  src/cuda/sm80/backend.cpp
  src/cuda/sm90/backend.cpp
  src/cuda/sm90/tensor_map.cpp)

# Targets are given as flags: CMake cannot spell 90a without PTX, nor targets for single files.
#
# The portable GEMMs all come from Ampere's PTX, so Hopper tests the very code that other chips run.
# The shared kernels gain from instructions that came with 8.9 and 9.0. A chip without machine code
# compiles Ampere's PTX when it loads the library.
set(portable_targets -gencode=arch=compute_80,code=compute_80)
set(shared_targets ${portable_targets})
foreach(gpu IN LISTS MOEFUSE_GPUS)
  set(ptx ${gpu})
  if(gpu GREATER 90)
    set(ptx 90)
  endif()
  list(APPEND portable_targets -gencode=arch=compute_80,code=sm_${gpu})
  list(APPEND shared_targets -gencode=arch=compute_${ptx},code=sm_${gpu})
endforeach()
set_source_files_properties(${portable_gemms} PROPERTIES COMPILE_OPTIONS "${portable_targets}")
set_source_files_properties(${shared_kernels} PROPERTIES COMPILE_OPTIONS "${shared_targets}")
set_source_files_properties(${hopper_gemms} PROPERTIES
  COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a;-lineinfo")

# C++20 is the newest that nvcc 12.8 reads, which binds every header that a kernel includes too.
set_target_properties(moefuse PROPERTIES
  CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_compile_options(moefuse PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
target_include_directories(moefuse SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

if(MOEFUSE_TRAP_ON_HANG)
  target_compile_definitions(moefuse PRIVATE MOEFUSE_TRAP_ON_HANG)
endif()
if(MOEFUSE_WERROR)
  target_compile_options(moefuse PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xptxas=-v>")
  set_target_properties(moefuse PROPERTIES
    CUDA_COMPILER_LAUNCHER "bash;${PROJECT_SOURCE_DIR}/cmake/strict_ptxas.sh")
endif()
