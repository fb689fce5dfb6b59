/* NVIDIA's headers include this file, which comes with nvcc and not with torch. */
#pragma once
#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __forceinline__ inline
#define CUDARTAPI
#define CUDARTAPI_CDECL
