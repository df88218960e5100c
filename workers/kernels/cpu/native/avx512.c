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
#define REGISTERS 32
#define FMA _mm512_fmadd_ps
#define ZERO_EXTEND(h) _mm512_cvtepu16_epi32((__m256i)(h))
#define WIDEN_F16(h) _mm512_cvtph_ps((__m256i)(h))
#define BYTES_TO_HALVES(q) _mm256_cvtepi8_epi16((__m128i)(q))
#define BYTES_TO_INTS(q) _mm512_cvtepi8_epi32((__m128i)(q))
#define BYTES_TO_WORDS(h) _mm512_cvtepi8_epi16((__m256i)(h))
#define MADD_WORDS(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#define MADD_BYTES(a, b) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define IN_REGISTER(r) __asm__("" : "+v"(r))
/* AVX512-BF16 and VNNI, which Python asks for only where the processor has them. They are in assembly, so that
 * the compiler uses them nowhere else. Older compilers come with assemblers that do not know them. */
#if __GNUC__ >= 10 || __clang_major__ >= 9
#define DOT_PAIRS(a, b, acc)                                                                              \
    ({ vec sum = acc; __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); sum; })
#define DOT_BYTES(w, x, acc)                                                                              \
    ({ ints dot = acc; __asm__("vpdpbusd %2, %1, %0" : "+v"(dot) : "v"(w), "v"(x)); dot; })
#endif
#if defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define AMX_CONFIGURE(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(*(shapes)))
#define AMX_RELEASE() __asm__ volatile("tilerelease")
#define AMX_LOAD(tile, from, stride)                                                                      \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((long)(stride)) : "memory")
#define AMX_STORE(tile, to, stride)                                                                       \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((long)(stride)) : "memory")
#define AMX_DOT_PAIRS(sums, x, w) __asm__ volatile("tdpbf16ps %tmm" #w ", %tmm" #x ", %tmm" #sums)
#endif
#include "build.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
