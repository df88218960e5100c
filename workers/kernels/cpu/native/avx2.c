#ifdef __x86_64__
#include <immintrin.h>

#include "jobs.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define BUILD avx2_build
#define NAME "avx2"
#define LANES 8
#define TILE_ROWS 6
#define FMA _mm256_fmadd_ps
#define ZERO_EXTEND(h) _mm256_cvtepu16_epi32((__m128i)(h))
#include "build.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
