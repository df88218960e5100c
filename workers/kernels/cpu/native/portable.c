/* The baseline of any processor. Tests also build it with the AVX-512 shapes, to run those anywhere. */
#ifndef LANES
#define LANES 4
#define TILE_ROWS 6
#else
#define HIGH(pairs) (vec)((pairs) & 0xffff0000)
#define DOT_PAIRS(a, b, acc) ((acc) + HIGH(a) * HIGH(b) + HIGH((a) << 16) * HIGH((b) << 16))
#endif

#if defined(__aarch64__) && LANES == 4
#include <arm_neon.h>
#define FMA(a, b, c) vfmaq_f32(c, a, b)
#endif

#define BUILD portable_build
#define NAME "portable"
#include "build.h"
