#ifdef __x86_64__
#include <immintrin.h>

#include "jobs.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define BUILD avx2_build
#define NAME "avx2"
#define LANES 8
#define TILE_ROWS 6
#define FMA _mm256_fmadd_ps
#define ZERO_EXTEND(h) _mm256_cvtepu16_epi32((__m128i)(h))
#define WIDEN_F16(h) _mm256_cvtph_ps((__m128i)(h))
#define BYTES_TO_HALVES(q) _mm_cvtepi8_epi16(_mm_cvtsi64_si128((long)(q)))
#define BYTES_TO_INTS(q) _mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long)(q)))
#define BYTES_TO_WORDS(h) _mm256_cvtepi8_epi16((__m128i)(h))
#define MADD_WORDS(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#define MADD_BYTES(a, b) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#define IN_REGISTER(v) __asm__("" : "+x"(v))
/* AVX-VNNI. See avx512.c for why it is in assembly. */
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define DOT_BYTES(w, x, acc)                                                                              \
    ({ ints dot = acc; __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(dot) : "x"(w), "x"(x)); dot; })
#endif
#include "build.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
