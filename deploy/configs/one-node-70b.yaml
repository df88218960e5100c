# baton serve --config deploy/configs/one-node-70b.yaml
# One node with eight 80 GB GPUs: four workers of two GPUs each. Set BATON_API_KEY and HF_TOKEN first.
format_version: 1
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
tp: 2
# The weights leave a pair of GPUs room for only about 60,000 tokens of KV, so decode gets most of the workers.
prefill: 1
decode: 3
max_model_len: 32768
host: 0.0.0.0
