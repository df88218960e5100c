/* out = x @ weight.T + bias. A task takes a block of rows and two panels of columns. */
#include "gemm.h"
#include "quantized.h"

INLINE void write_sums(char *to, long stride, const float *sums, long rows, long count, const long type) {
    for (long r = 0; r < rows; r++, to += stride, sums += COLUMNS)
        for (long c = 0; c < count; c += LANES) store_until(to, c, count, type, load(sums, c, F32));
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
    else multiply_floats(sums, job, first, rows, packed_column);
    for (long r = 0; matrix->bias && r < rows; r++)
        for (long c = 0; c < COLUMNS; c++) sums[r * COLUMNS + c] += matrix->bias[packed_column + c];
    for (float *gate = sums; matrix->gated && gate < sums + rows * COLUMNS; gate += COLUMNS)
        UNROLLED (int c = 0; c < PANEL; c += LANES)
            store(gate, c, F32, silu_of(load(gate, c, F32)) * load(gate, PANEL + c, F32));
    for (long i = 0; job->gelu && i < rows * COLUMNS; i += LANES) store(sums, i, F32, gelu_of(load(sums, i, F32)));
    EACH_TYPE(out_type, write_sums(out, stride, sums, rows, MIN(width, matrix->outputs - column), N))
}
