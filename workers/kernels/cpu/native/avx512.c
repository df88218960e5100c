#ifdef __x86_64__
#include <immintrin.h>

#include "jobs.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

#define BUILD avx512_build
#define NAME "avx512"
#define LANES 16
#define TILE_ROWS 12
#define FMA _mm512_fmadd_ps
#define ZERO_EXTEND(h) _mm512_cvtepu16_epi32((__m256i)(h))
/* AVX512-BF16, which Python asks for only where the processor has it. In assembly, so that the compiler uses
 * it nowhere else. Older compilers come with assemblers that do not know it. */
#if __GNUC__ >= 10 || __clang_major__ >= 9
#define DOT_PAIRS(a, b, acc)                                                                              \
    ({ vec sum = acc; __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); sum; })
#endif
#include "build.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
