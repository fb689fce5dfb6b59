/* CUPTI, through which torch's profiler hears of kernels. It hears of none. */
#include "stand_in.h"

#include <cupti_result.h>
#include <cupti_version.h>

CUptiResult cuptiGetVersion(uint32_t *version) { return *version = CUPTI_API_VERSION, 0; }

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
  return *text = vgpu_refusal(), CUPTI_SUCCESS;
}
