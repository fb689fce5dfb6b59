/* cuDNN's older API, which torch uses for batch norm and recurrent layers. */
#include "stand_in.h"

#include <cudnn.h>
#include <stdlib.h>
#include <string.h>

#define KEPT(kind)                                                                  \
  cudnnStatus_t cudnnCreate##kind##Descriptor(cudnn##kind##Descriptor_t *created) { \
    *created = calloc(1, sizeof **created);                                         \
    return *created ? 0 : CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED;       \
  }                                                                                 \
  cudnnStatus_t cudnnDestroy##kind##Descriptor(cudnn##kind##Descriptor_t created) { \
    return free(created), 0;                                                        \
  }

/* Tensors */

struct cudnnTensorStruct {
  cudnnDataType_t type;
  int rank, sizes[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
};
KEPT(Tensor)

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type,
                                         int rank, const int sizes[], const int strides[]) {
  if (rank < 0 || rank > CUDNN_DIM_MAX) return CUDNN_STATUS_BAD_PARAM;
  *tensor = (struct cudnnTensorStruct){.type = type, .rank = rank};
  memcpy(tensor->sizes, sizes, rank * sizeof *sizes);
  memcpy(tensor->strides, strides, rank * sizeof *strides);
  return 0;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(const cudnnTensorDescriptor_t tensor, int room,
                                         cudnnDataType_t *type, int *rank, int sizes[],
                                         int strides[]) {
  for (int i = 0; i < room && i < tensor->rank; i++)
    sizes[i] = tensor->sizes[i], strides[i] = tensor->strides[i];
  return *type = tensor->type, *rank = tensor->rank, 0;
}

/* Recurrent layers. The weights' size is arithmetic, and the other sizes are estimates. */

#define RNN "cuDNN RNN"

struct cudnnRNNStruct {
  size_t gates, directions, layers, biases, input, hidden, output, element;
};
KEPT(RNN)

struct cudnnRNNDataStruct {
  size_t steps; /* Of all sequences together. */
};
KEPT(RNNData)

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t bias,
                                       cudnnDirectionMode_t direction, cudnnRNNInputMode_t mode,
                                       cudnnDataType_t type, cudnnDataType_t precision,
                                       cudnnMathType_t math, int32_t input, int32_t hidden,
                                       int32_t projection, int32_t layers,
                                       cudnnDropoutDescriptor_t dropout, uint32_t flags) {
  if (mode != CUDNN_LINEAR_INPUT || (bias != CUDNN_RNN_DOUBLE_BIAS && bias != CUDNN_RNN_NO_BIAS))
    return vgpu_refuse(__func__, CUDNN_STATUS_NOT_SUPPORTED);
  *rnn = (struct cudnnRNNStruct){
      .gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1,
      .directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1,
      .layers = layers,
      .biases = bias == CUDNN_RNN_DOUBLE_BIAS ? 2 : 0,
      .input = input,
      .hidden = hidden,
      .output = projection ? projection : hidden,
      .element = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2,
  };
  return 0;
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data, cudnnDataType_t type,
                                        cudnnRNNDataLayout_t layout, int longest, int batch_size,
                                        int width, const int lengths[], void *padding) {
  data->steps = 0;
  for (int i = 0; i < batch_size; i++) data->steps += lengths[i];
  return 0;
}

/* A cell is one direction of one layer. Its matrices are one for each gate from the input, one for
   each gate from the state, and then the projection, if there is one. */
static size_t rows(cudnnRNNDescriptor_t rnn, size_t matrix) {
  if (matrix < 2 * rnn->gates) return rnn->hidden;
  return rnn->output == rnn->hidden ? 0 : rnn->output;
}

static size_t columns(cudnnRNNDescriptor_t rnn, size_t cell, size_t matrix) {
  if (matrix >= rnn->gates) return matrix < 2 * rnn->gates ? rnn->output : rnn->hidden;
  return cell < rnn->directions ? rnn->input : rnn->directions * rnn->output;
}

static size_t matrix_offset(cudnnRNNDescriptor_t rnn, size_t cell, size_t matrix) {
  size_t elements = 0, in_cell = 2 * rnn->gates + 1;
  for (size_t i = 0; i < cell * in_cell + matrix; i++)
    elements += rows(rnn, i % in_cell) * columns(rnn, i / in_cell, i % in_cell);
  return elements * rnn->element;
}

/* The biases come after the matrices of all cells. */
static size_t bias_offset(cudnnRNNDescriptor_t rnn, size_t cell, size_t matrix) {
  return matrix_offset(rnn, rnn->layers * rnn->directions, 0) +
         (cell * rnn->biases * rnn->gates + matrix) * rnn->hidden * rnn->element;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         size_t *size) {
  return *size = bias_offset(rnn, rnn->layers * rnn->directions, 0), 0;
}

static void locate(cudnnTensorDescriptor_t tensor, void **address, const char *at, int height,
                   int width) {
  if (address) *address = height ? (void *)at : NULL;
  if (!tensor) return;
  *tensor = (struct cudnnTensorStruct){
      .rank = height ? 3 : 0, .sizes = {1, height, width}, .strides = {height * width, width, 1}};
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t cell,
                                      size_t size, const void *weights, int32_t matrix,
                                      cudnnTensorDescriptor_t matrix_shape, void **matrix_address,
                                      cudnnTensorDescriptor_t bias_shape, void **bias_address) {
  const char *start = weights;
  bool has_bias = (size_t)matrix < rnn->biases * rnn->gates;
  locate(matrix_shape, matrix_address, start + matrix_offset(rnn, cell, matrix), rows(rnn, matrix),
         columns(rnn, cell, matrix));
  locate(bias_shape, bias_address, start + bias_offset(rnn, cell, matrix),
         has_bias ? rnn->hidden : 0, 1);
  return 0;
}

/* The workspace is taken to hold one layer's gates. The reserve is taken to hold what backward
   needs of every layer: the gates, the output and, in an LSTM or a GRU, one more state. */
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t data,
                                        size_t *workspace, size_t *reserve) {
  size_t state = data->steps * rnn->directions * rnn->hidden * rnn->element;
  size_t saved = mode == CUDNN_FWD_MODE_TRAINING ? rnn->gates + 1 + (rnn->gates > 1) : 0;
  if (workspace) *workspace = rnn->gates * state;
  if (reserve) *reserve = rnn->layers * saved * state;
  return vgpu_report(RNN), 0;
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t handle, size_t *size) {
  return *size = MIB, vgpu_report(RNN), 0;
}
