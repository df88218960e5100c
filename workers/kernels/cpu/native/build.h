/* Every kernel, for the instruction set that the including file describes. */
#include "attention.h"
#include "delta.h"
#include "encoder.h"
#include "latent.h"
#include "linear.h"
#include "rowwise.h"

const Build BUILD = {
    NAME, COLUMNS, TAKES_PAIRS, TAKES_AMX, PRODUCTS,
    pack, stage, linear, norm, silu, rope, store_token, attention, transfer,
    store_latent, latent_attention, convolve, delta_rule, layer_norm, encoder_attention,
    stage_row,
};
