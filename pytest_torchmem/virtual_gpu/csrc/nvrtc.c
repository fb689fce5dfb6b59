/* NVRTC. No kernel ever runs, so every program compiles at once, to an empty string. */
#include "stand_in.h"

#include <cuda.h>
#include <nvrtc.h>

nvrtcResult nvrtcVersion(int *major, int *minor) {
  return *major = CUDA_VERSION / 1000, *minor = CUDA_VERSION % 1000 / 10, NVRTC_SUCCESS;
}

#define EMPTY(output)                                                                          \
  nvrtcResult nvrtcGet##output##Size(nvrtcProgram program, size_t *size) { return *size = 1, 0; } \
  nvrtcResult nvrtcGet##output(nvrtcProgram program, char *text) { return *text = 0, 0; }
EMPTY(PTX)
EMPTY(CUBIN)
EMPTY(ProgramLog)

nvrtcResult nvrtcGetLoweredName(nvrtcProgram program, const char *const expression,
                                const char **name) {
  return *name = "kernel", NVRTC_SUCCESS;
}
