#include "cuda/sm80/row_gemm.cuh"

namespace moefuse::cuda::sm80 {

template void multiply_rows<Narrow, BFloat16>(const Call&, const RowProduct&);

}  // namespace moefuse::cuda::sm80
