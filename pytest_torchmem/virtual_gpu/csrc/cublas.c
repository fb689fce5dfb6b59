/* cuBLAS. torch gives it a workspace of a fixed size, so nothing here takes memory. */
#include "stand_in.h"

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>

struct cublasContext {
  cublasMath_t math_mode;
  cublasPointerMode_t pointer_mode;
};

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
  return (*handle = calloc(1, sizeof **handle)) ? 0 : CUBLAS_STATUS_ALLOC_FAILED;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) { return free(handle), 0; }

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return handle->math_mode = mode, 0;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) {
  return *mode = handle->math_mode, 0;
}

cublasStatus_t cublasSetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t mode) {
  return handle->pointer_mode = mode, 0;
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t *mode) {
  return *mode = handle->pointer_mode, 0;
}

/* MAGMA moves the parts that it factorizes on the host with these. A matrix is column-major. */
cublasStatus_t cublasSetMatrixAsync(int rows, int columns, int element, const void *from,
                                    int from_stride, void *to, int to_stride, cudaStream_t stream) {
  if (rows < 0 || columns < 0) return CUBLAS_STATUS_INVALID_VALUE;
  size_t size = element;
  cudaMemcpy2DAsync(to, to_stride * size, from, from_stride * size, rows * size, columns,
                    cudaMemcpyDefault, stream);
  return 0;
}

cublasStatus_t cublasSetVectorAsync(int count, int element, const void *from, int from_stride,
                                    void *to, int to_stride, cudaStream_t stream) {
  return cublasSetMatrixAsync(1, count, element, from, from_stride, to, to_stride, stream);
}

ALIAS(cublasGetMatrixAsync, cublasSetMatrixAsync);
ALIAS(cublasGetVectorAsync, cublasSetVectorAsync);

size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }

cublasStatus_t cublasGetVersion_v2(cublasHandle_t handle, int *version) {
  return *version = CUBLAS_VERSION, 0;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int *found) {
  results[0] = (cublasLtMatmulHeuristicResult_t){.wavesCount = 1};
  return *found = 1, 0;
}
