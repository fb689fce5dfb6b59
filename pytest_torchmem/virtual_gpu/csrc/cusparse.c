/* cuSPARSE. A product of sparse matrices has as many entries as only their values can tell. */
#include "stand_in.h"

#include <cusparse.h>
#include <stdlib.h>

struct cusparseSpMatDescr {
  int64_t rows, columns, entries;
};

static cusparseStatus_t create(cusparseSpMatDescr_t *matrix, int64_t rows, int64_t columns,
                               int64_t entries) {
  if (!(*matrix = malloc(sizeof **matrix))) return CUSPARSE_STATUS_ALLOC_FAILED;
  return **matrix = (struct cusparseSpMatDescr){rows, columns, entries}, 0;
}

cusparseStatus_t cusparseCreateCsr(cusparseSpMatDescr_t *matrix, int64_t rows, int64_t columns,
                                   int64_t entries, void *offsets, void *indices, void *values,
                                   cusparseIndexType_t offset_type, cusparseIndexType_t index_type,
                                   cusparseIndexBase_t base, cudaDataType value_type) {
  return create(matrix, rows, columns, entries);
}

cusparseStatus_t cusparseCreateCoo(cusparseSpMatDescr_t *matrix, int64_t rows, int64_t columns,
                                   int64_t entries, void *row_indices, void *column_indices,
                                   void *values, cusparseIndexType_t index_type,
                                   cusparseIndexBase_t base, cudaDataType value_type) {
  return create(matrix, rows, columns, entries);
}

cusparseStatus_t cusparseDestroySpMat(cusparseConstSpMatDescr_t matrix) {
  return free((void *)matrix), 0;
}

/* torch asks only about a product, which still has the entries that it was created with. */
cusparseStatus_t cusparseSpMatGetSize(cusparseConstSpMatDescr_t matrix, int64_t *rows,
                                      int64_t *columns, int64_t *entries) {
  vgpu_report(__func__);
  return *rows = matrix->rows, *columns = matrix->columns, *entries = matrix->entries, 0;
}
