/* out = x @ weight.T + bias. A task takes a block of rows and two panels of columns. */
#include "gemm.h"
#include "quantized.h"

/* x times the normal distribution's integral. `terms` fit the logarithm of its tail, to within 1e-7 of GELU.
 * A task's vectors go through each stage together, which hides the latency of the chain. */
INLINE void gelu_row(float *row) {
    enum { COUNT = COLUMNS / LANES };
    const float terms[] = {2.0129239e-05f, -0.0005075949f, 0.005513102f, -0.036878907f, -0.31810943f, -0.79791286f, -0.69314656f};
    vec sizes[COUNT], logs[COUNT];
    UNROLLED (int v = 0; v < COUNT; v++) {
        sizes[v] = (vec)((bits)load(row, v * LANES, F32) & 0x7fffffff);
        sizes[v] = choose(sizes[v] < 6.f, sizes[v], splat(6)), logs[v] = splat(terms[0]);
    }
    UNROLLED (size_t i = 1; i < sizeof terms / sizeof *terms; i++)
        UNROLLED (int v = 0; v < COUNT; v++) logs[v] = FMA(logs[v], sizes[v], splat(terms[i]));
    UNROLLED (int v = 0; v < COUNT; v++) {
        const vec x = load(row, v * LANES, F32);
        store(row, v * LANES, F32, FMA(-sizes[v], exp_negative(logs[v]), choose(x < 0.f, splat(0), x)));
    }
}

/* GELU is applied here, where its arithmetic hides the wait for the output's cache lines. */
INLINE void write_sums(char *to, long stride, float *sums, long rows, long count, long gelu, const long type) {
    for (long r = 0; r < rows; r++, to += stride, sums += COLUMNS) {
        if (gelu) gelu_row(sums);
        for (long c = 0; c < count; c += LANES) store_until(to, c, count, type, load(sums, c, F32));
    }
}

static void linear(const void *arg, long task) {
    const Linear *job = arg;
    const Matrix *matrix = &job->matrix;
    const long across = column_tasks(matrix, COLUMNS), blocks = CEIL_DIV(job->rows, ROW_BLOCK);
    const long block = task / across, packed_column = task % across * COLUMNS;
    const long first = job->rows * block / blocks, rows = job->rows * (block + 1) / blocks - first;
    const long width = matrix->gated ? PANEL : COLUMNS, column = task % across * width;
    const long out_type = job->feeds ? staged_type(job->feeds) : job->type;
    const long stride = job->feeds ? DEPTH * 4 : matrix->outputs * SIZE(out_type);
    char *out = job->feeds ? staged_at(job->feeds, first, column)
                           : (char *)job->out + first * stride + column * SIZE(out_type);

    float sums[ROW_BLOCK * COLUMNS] __attribute__((aligned(64)));
    memset(sums, 0, rows * COLUMNS * sizeof(float));
    if (matrix->scales) multiply_quantized(sums, job, first, rows, packed_column);
    else multiply_floats(sums, job, first, rows, packed_column, (Destination){out, stride, width * SIZE(out_type)});
    for (long r = 0; matrix->bias && r < rows; r++)
        for (long c = 0; c < COLUMNS; c++) sums[r * COLUMNS + c] += matrix->bias[packed_column + c];
    for (float *gate = sums; matrix->gated && gate < sums + rows * COLUMNS; gate += COLUMNS)
        UNROLLED (int c = 0; c < PANEL; c += LANES)
            store(gate, c, F32, silu_of(load(gate, c, F32)) * load(gate, PANEL + c, F32));
    EACH_TYPE(out_type, write_sums(out, stride, sums, rows, MIN(width, matrix->outputs - column), job->gelu, N))
}
