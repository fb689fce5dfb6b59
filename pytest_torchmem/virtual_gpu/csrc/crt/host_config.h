/* NVIDIA's headers include this file, which comes with nvcc and not with torch. */
