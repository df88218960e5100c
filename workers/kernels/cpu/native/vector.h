/* Vectors of LANES floats, and their conversion from and to each storage type. */
#pragma once
#include "jobs.h"

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef int8_t quarters __attribute__((vector_size(LANES)));

/* Packed weights lie in panels two vectors wide. A LINE is a panel's bytes for each step along its depth. */
enum { PANEL = 2 * LANES, COLUMNS = PANELS * PANEL };
#define LINE(type) (PANEL * ((type) == PAIRS ? 4 : SIZE(type)))

/* Fusing is explicit, and the compiler's own is off, so that every tile shape rounds alike. */
#ifndef FMA
#define FMA(a, b, c) ((a) * (b) + (c))
#endif
#ifndef REGISTERS
#define REGISTERS 16
#endif
#ifndef ZERO_EXTEND
#define ZERO_EXTEND(h) __builtin_convertvector(h, bits)
#endif
#ifndef BYTES_TO_HALVES
#define BYTES_TO_HALVES(q) __builtin_convertvector(q, halves)
#define BYTES_TO_INTS(q) __builtin_convertvector(q, ints)
#endif
#ifndef WIDEN_F16
#define WIDEN_F16(h) widen((bits)ZERO_EXTEND(h), F16)
#endif
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)") for
#else
#define UNROLLED _Pragma("GCC unroll 16") for
#endif

/* Runs `call` with a constant N equal to `count`, which lets a tile's sums live in registers. */
#define WHEN(n, count, call) if ((count) == (n)) { enum { N = (n) }; call; }
#define UP_TO_6(base, count, call)                                                                        \
    WHEN(base + 1, count, call) WHEN(base + 2, count, call) WHEN(base + 3, count, call)                   \
    WHEN(base + 4, count, call) WHEN(base + 5, count, call) WHEN(base + 6, count, call)
#define EACH_TYPE(type, call) WHEN(F32, type, call) WHEN(BF16, type, call) WHEN(F16, type, call)
#define EACH_CACHE_TYPE(type, call) EACH_TYPE(type, call) WHEN(FP8, type, call)

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ints mask, vec yes, vec no) { return (vec)((mask & (ints)yes) | (~mask & (ints)no)); }

INLINE ints lane_numbers(void) {
    ints numbers;
    UNROLLED (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

/* Swaps each run of `run` lanes with its neighbour. */
INLINE vec swap_lanes(vec v, const int run) {
    vec swapped;
    UNROLLED (int i = 0; i < LANES; i++) swapped[i] = v[i ^ run];
    return swapped;
}

INLINE float sum_lanes(vec v) {
    UNROLLED (int run = LANES / 2; run; run /= 2) v += swap_lanes(v, run);
    return v[0];
}

INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

/* The result is in every lane. */
INLINE vec largest_lane(vec v) {
    UNROLLED (int run = LANES / 2; run; run /= 2) v = larger(swap_lanes(v, run), v);
    return v;
}

/* e^x for x <= 0: exactly 1 at 0, exactly 0 far below, and within 3e-7 of the truth in between. */
INLINE vec exp_negative(vec x) {
    const vec rounder = splat(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    vec shifted = FMA(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = FMA(n, splat(2.12194440e-4f), FMA(n, splat(-0.693359375f), x)); /* x - n ln 2 */
    const float taylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 720.f);
    UNROLLED (int i = 0; i < 6; i++) series = FMA(series, r, splat(taylor[i]));
    return choose(x < -80.f, splat(0), series * (vec)(((bits)shifted + 127) << 23));
}

INLINE vec silu_of(vec x) {
    vec decay = exp_negative((vec)((bits)x | 0x80000000));
    return x * choose(x < 0.f, decay, splat(1)) / (1.f + decay);
}

INLINE vec tanh_of(vec x) {
    vec decay = exp_negative(2.f * (vec)((bits)x | 0x80000000));
    return (vec)((bits)((1.f - decay) / (1.f + decay)) | ((bits)x & 0x80000000));
}

/* The 16-bit numbers in the low half of each lane, whose high half is zero. */
INLINE vec widen(bits h, long type) {
    if (type == BF16) return (vec)(h << 16);
    ints size = (ints)(h & 0x7fff);
    vec normal = (vec)((size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23)));
    vec value = choose(size < 0x400, __builtin_convertvector(size, vec) * 0x1p-24f, normal);
    return (vec)((bits)value | (h & 0x8000) << 16);
}

/* Rounds to nearest, ties to even. */
INLINE bits narrow(vec v, long type) {
    bits u = (bits)v, size = u & 0x7fffffff;
    if (type == BF16) return (u + 0x7fff + (u >> 16 & 1)) >> 16 | ((bits)(v != v) & 0x7fc0);
    bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    bits subnormal = (bits)((vec)size + 0.5f) - (bits)splat(0.5f);
    vec finite = choose((vec)size < 0x1p-14f, (vec)subnormal, (vec)normal);
    vec other = (vec)(0x7c00 | ((bits)(v != v) & 0x200));
    return (bits)choose((vec)size < 65520.f, finite, other) | (u >> 16 & 0x8000);
}

/* Rounds to float8_e4m3fn, ties to even. Anything beyond its range becomes its largest value. */
INLINE bits narrow_to_fp8(vec v) {
    vec size = (vec)((bits)v & 0x7fffffff);
    size = choose(size < 448.f, size, splat(448));
    bits normal = ((bits)size - (120 << 23) + 0x7ffff + ((bits)size >> 20 & 1)) >> 20;
    bits subnormal = (bits)(size + 0x1p14f) - (bits)splat(0x1p14f);
    return (bits)choose(size < 0x1p-6f, (vec)subnormal, (vec)normal) | ((bits)v >> 24 & 0x80);
}

INLINE quarters load_quarters(const void *from) {
    quarters q;
    return memcpy(&q, from, sizeof q), q;
}

/* FP8 is read as a float16 with the same bits, which is this many times too small. Readers scale it anyway. */
#define SHORTFALL(type) ((type) == FP8 ? 256.f : 1.f)

INLINE vec load(const void *base, long index, long type) {
    const char *from = (const char *)base + index * SIZE(type);
    vec v;
    halves h;
    if (type == F32) return memcpy(&v, from, sizeof v), v;
    if (type == FP8) return WIDEN_F16((halves)BYTES_TO_HALVES(load_quarters(from)) << 7 & 0xbfff);
    memcpy(&h, from, sizeof h);
    return type == F16 ? (vec)WIDEN_F16(h) : widen((bits)ZERO_EXTEND(h), type);
}

/* Half of 2 * LANES numbers. Of a 16-bit type: the even or the odd numbers, which takes one bit operation and
 * no shuffle. Otherwise the first or the second vector. */
INLINE vec load_half(const char *from, const int second, const long type) {
    if (SIZE(type) != 2) return load(from, second * LANES, type);
    bits both = (bits)load(from, 0, F32);
    if (type == BF16) return (vec)(second ? both & 0xffff0000 : both << 16);
    return widen(second ? both >> 16 : both & 0xffff, F16);
}

INLINE void store(void *base, long index, long type, vec v) {
    char *to = (char *)base + index * SIZE(type);
    if (type == F32) {
        memcpy(to, &v, sizeof v);
    } else if (type == FP8) {
        quarters q = __builtin_convertvector(narrow_to_fp8(v), quarters);
        memcpy(to, &q, sizeof q);
    } else {
        halves h = __builtin_convertvector(narrow(v, type), halves);
        memcpy(to, &h, sizeof h);
    }
}

/* As `load` and `store`, for a row that ends at `end`. Lanes past it read as zero. */
INLINE vec load_until(const void *base, long index, long end, long type) {
    if (__builtin_expect(index + LANES <= end, 1)) return load(base, index, type);
    float rest[LANES] = {0};
    memcpy(rest, (const char *)base + index * SIZE(type), (end - index) * SIZE(type));
    return load(rest, 0, type);
}

INLINE void store_until(void *base, long index, long end, long type, vec v) {
    float rest[LANES];
    if (__builtin_expect(index + LANES <= end, 1)) {
        store(base, index, type, v);
    } else {
        store(rest, 0, type, v);
        memcpy((char *)base + index * SIZE(type), rest, (end - index) * SIZE(type));
    }
}

/* The step of every matrix product here: acc[r] += x[r * stride] * (left, right). */
INLINE void add_products(vec acc[][2], const float *x, long stride, vec left, vec right, const int rows) {
    UNROLLED (int r = 0; r < rows; r++) {
        vec factor = splat(x[r * stride]);
        acc[r][0] = FMA(factor, left, acc[r][0]);
        acc[r][1] = FMA(factor, right, acc[r][1]);
    }
}

OUTLINE void read_row(float *to, const void *from, long count, long type) {
    EACH_TYPE(type, for (long i = 0; i < count; i += LANES)
        store_until(to, i, count, F32, load_until(from, i, count, N)))
}

OUTLINE void write_row(void *to, const float *from, long count, long type) {
    EACH_CACHE_TYPE(type, for (long i = 0; i < count; i += LANES)
        store_until(to, i, count, N, load_until(from, i, count, F32)))
}

/* The types are the same, or one is float32. */
INLINE void convert_row(void *to, long to_type, const void *from, long from_type, long count) {
    if (to_type == from_type) memcpy(to, from, count * SIZE(to_type));
    else if (to_type == F32) read_row(to, from, count, from_type);
    else write_row(to, from, count, to_type);
}
