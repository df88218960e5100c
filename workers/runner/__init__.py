"""Running a forward batch on one rank: inputs, CUDA graphs, pool sizing and warm-up."""
