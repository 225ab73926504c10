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

target_sources(moefuse PRIVATE
  src/cuda/address_table.cu
  src/cuda/backend.cpp
  src/cuda/plan.cu
  src/cuda/quantize.cu
  src/cuda/rowwise.cu
  src/cuda/runtime.cpp
  src/cuda/sm90/activation_backward_gemm.cu
  src/cuda/sm90/activation_gemm.cu
  src/cuda/sm90/fp8_activation_backward_gemm.cu
  src/cuda/sm90/fp8_activation_gemm.cu
  src/cuda/sm90/fp8_plain_gemms.cu
  src/cuda/sm90/plain_gemms.cu
  src/cuda/sm90/tensor_map.cpp)
# The target is given as a flag: CMake's own spelling of 90a would add PTX, or is not understood.
set_target_properties(moefuse PROPERTIES
  CUDA_ARCHITECTURES OFF CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_compile_options(moefuse PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a$<COMMA>code=sm_90a;-lineinfo;-Xfatbin=-compress-all>")
target_include_directories(moefuse SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

if(MOEFUSE_TRAP_ON_HANG)
  target_compile_definitions(moefuse PRIVATE MOEFUSE_TRAP_ON_HANG)
endif()
if(MOEFUSE_WERROR)
  target_compile_options(moefuse PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xptxas=-v>")
  set_target_properties(moefuse PROPERTIES
    CUDA_COMPILER_LAUNCHER "bash;${PROJECT_SOURCE_DIR}/cmake/strict_ptxas.sh")
endif()
