/* Every kernel, for the instruction set that the including file describes. */
#include "attention.h"
#include "linear.h"
#include "rowwise.h"

const Build BUILD = {
    NAME, COLUMNS, TAKES_PAIRS, TAKES_AMX, PRODUCTS,
    pack, stage, linear, norm, silu, rope, attention, transfer,
};
