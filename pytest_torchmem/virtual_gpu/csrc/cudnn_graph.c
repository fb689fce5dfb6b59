/* cuDNN's graph API, which torch uses for convolutions and attention. Every graph has one engine,
   which asks for no workspace. A real one often does, so each execution is reported. */
#include "stand_in.h"

#include <cudnn.h>
#include <stdlib.h>

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *value) {
  *value = part == MAJOR_VERSION   ? CUDNN_MAJOR
           : part == MINOR_VERSION ? CUDNN_MINOR
                                   : CUDNN_PATCHLEVEL;
  return 0;
}

void cudnnGetLastErrorString(char *message, size_t size) {
  if (size) *message = 0;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
  return *stream = NULL, 0;
}

/* A descriptor inherits the contents of those that it is made from, up to the execution plan. */
enum { CONVOLUTION = 1, ATTENTION = 2 };
struct descriptor {
  int contents;
};

/* Operations that the headers of older versions have no name for. */
enum { SDPA_FORWARD = 41, SDPA_BACKWARD = 43, SOFTMAX = 45 };

static int contents_of(int type) {
  switch (type) {
    case CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR: return CONVOLUTION;
    /* Attention is known by its softmax, which older versions make of reductions. */
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
    case SDPA_FORWARD:
    case SDPA_BACKWARD:
    case SOFTMAX: return ATTENTION;
    default: return 0;
  }
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *created) {
  struct descriptor *descriptor = malloc(sizeof *descriptor);
  if (!descriptor) return CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED;
  descriptor->contents = contents_of(type);
  return *created = (cudnnBackendDescriptor_t)descriptor, 0;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return free(descriptor), 0;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t whole,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
  struct descriptor *const *parts = values;
  for (int64_t i = 0; type == CUDNN_TYPE_BACKEND_DESCRIPTOR && i < count; i++)
    if (parts[i]) ((struct descriptor *)whole)->contents |= parts[i]->contents;
  return 0;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const whole,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values) {
  bool is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE ||
                   name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
  bool is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
  /* The rest are lists, such as an engine's knobs and notes, and are empty. */
  if (count) *count = is_engine || is_number;
  if (!values || room < 1) return 0;
  if (is_engine) **(struct descriptor **)values = *(struct descriptor *)whole;
  else if (type == CUDNN_TYPE_INT32) *(int32_t *)values = 0;
  else if (is_number) *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return 0;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t tensors) {
  int contents = ((struct descriptor *)plan)->contents;
  vgpu_report(contents & CONVOLUTION ? "cuDNN convolution"
              : contents & ATTENTION ? "cuDNN attention"
                                     : __func__);
  return 0;
}
