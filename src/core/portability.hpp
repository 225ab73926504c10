#pragma once

// Marks code that the CPU back end, the GPU kernels and the host tests share.
#ifdef __CUDACC__
#define MOEFUSE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define MOEFUSE_HOST_DEVICE inline
#endif

// For a loop in such code over an array that must stay in a kernel's registers.
#ifdef __CUDA_ARCH__
#define MOEFUSE_UNROLL _Pragma("unroll")
#else
#define MOEFUSE_UNROLL
#endif
