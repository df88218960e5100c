/* The baseline of any processor. Tests also build it with the AVX-512 shapes, to run those anywhere. */
#ifndef LANES
#define LANES 4
#define TILE_ROWS 6
#else
#define REGISTERS 32
#define HIGH(pairs) (vec)((pairs) & 0xffff0000)
#define DOT_PAIRS(a, b, acc) ((acc) + HIGH(a) * HIGH(b) + HIGH((a) << 16) * HIGH((b) << 16))
#define SIGNED(a, from, width) ((ints)((bits)(a) << (32 - (from) - (width))) >> (32 - (width)))
#define BYTE_PRODUCT(w, x, at) (((w) >> (at) & 255) * SIGNED(x, at, 8))
#define BYTE_PAIR(w, x, at) (BYTE_PRODUCT(w, x, at) + BYTE_PRODUCT(w, x, (at) + 8))
#define MADD_WORDS(a, b) (SIGNED(a, 0, 16) * SIGNED(b, 0, 16) + SIGNED(a, 16, 16) * SIGNED(b, 16, 16))
#define MADD_BYTES(w, x) (((bits)BYTE_PAIR(w, x, 0) & 0xffff) | (bits)BYTE_PAIR(w, x, 16) << 16)
#define DOT_BYTES(w, x, acc) ((acc) + BYTE_PAIR(w, x, 0) + BYTE_PAIR(w, x, 16))
#endif

#if defined(__aarch64__) && LANES == 4
#include <arm_neon.h>
#define REGISTERS 32
#define FMA(a, b, c) vfmaq_f32(c, a, b)
#define WIDEN_F16(h) vcvt_f32_f16((float16x4_t)(h))
#define IN_REGISTER(v) __asm__("" : "+w"(v))
/* Python asks for `sdot` only where the processor has it. clang assembles it only if the target has it. */
#ifdef __ARM_FEATURE_DOTPROD
#define SDOT "sdot"
#elif !defined(__clang__)
#define SDOT ".arch armv8.2-a+dotprod\n sdot"
#endif
#endif

#ifdef SDOT
#define INT8_MIDDLE 0 /* It takes signed weights. */
#define DOT_BYTES(a, b, acc)                                                                              \
    ({ ints dot = acc; __asm__(SDOT " %0.4s, %1.16b, %2.16b" : "+w"(dot) : "w"(a), "w"(b)); dot; })
#endif

#define BUILD portable_build
#define NAME "portable"
#include "build.h"
