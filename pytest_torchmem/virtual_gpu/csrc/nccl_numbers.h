/* Reads and writes the elements of NCCL's types. A long double holds every one of them exactly. */
#pragma once
#include <math.h>
#include <nccl.h>
#include <stdint.h>

/* nccl.h has this name only with cuda_bf16.h, which we skip. */
#define BFLOAT16 9

#define C_TYPES(X)                                                                    \
  X(ncclInt8, int8_t) X(ncclUint8, uint8_t) X(ncclInt32, int32_t) X(ncclUint32, uint32_t) \
  X(ncclInt64, int64_t) X(ncclUint64, uint64_t) X(ncclFloat32, float) X(ncclFloat64, double)
#define WIDTH(name, type) case name: return sizeof(type);
#define LOAD(name, type) case name: return ((const type *)start)[i];
#define STORE(name, type) case name: ((type *)start)[i] = (type)value; return;

static size_t width(int type) {
  switch (type) { C_TYPES(WIDTH) }
  return type == ncclFloat16 || type == BFLOAT16 ? 2 : 1;
}

/* The two 16-bit floats differ in where the exponent ends and the fraction begins. */
static int fraction_bits(int type) { return type == BFLOAT16 ? 7 : 10; }
static int bias(int type) { return type == BFLOAT16 ? 127 : 15; }

/* 8-bit floats read as 0 and are never written, so a reduction leaves them as they are. */
static long double load(const void *start, size_t i, int type) {
  switch (type) { C_TYPES(LOAD) }
  if (width(type) != 2) return 0;
  int bits = ((const uint16_t *)start)[i], one = 1 << fraction_bits(type);
  int exponent = (bits & 0x7fff) / one, fraction = bits % one;
  double value = exponent ? ldexp(one + fraction, exponent - bias(type)) / one
                          : ldexp(fraction, 1 - bias(type)) / one;
  if (exponent > 2 * bias(type)) value = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -value : value;
}

static void store(void *start, size_t i, int type, long double value) {
  switch (type) { C_TYPES(STORE) }
  if (width(type) != 2) return;
  int one = 1 << fraction_bits(type), infinity = (2 * bias(type) + 1) * one;
  int bits = infinity + (isnan(value) ? one / 2 : 0);
  if (isfinite(value)) {
    int exponent = fabsl(value) < ldexpl(1, 1 - bias(type)) ? 1 - bias(type) : ilogbl(value);
    bits = (exponent + bias(type) - 1) * one + (int)rintl(ldexpl(fabsl(value), -exponent) * one);
    if (bits > infinity) bits = infinity;
  }
  ((uint16_t *)start)[i] = bits | (signbit(value) ? 0x8000 : 0);
}
