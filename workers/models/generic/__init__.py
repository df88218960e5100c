"""The transformers back end, which serves any decoder that has no file of its own.

transformers builds the model on the meta device (`skeleton`). Baton swaps its own layers in (`model`), splits
them over the ranks (`splitting`), and finds their tensors in the checkpoint (`names`). Before any weights are
read, `survey` watches transformers' own model run on made-up numbers, and `trial` checks that the swapped
model computes the same. A model that does not is refused.
"""
