#pragma once

// Marks code that the CPU back end, the GPU kernels and the host tests share.
#ifdef __CUDACC__
#define MOEFUSE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define MOEFUSE_HOST_DEVICE inline
#endif
