# baton serve --config deploy/configs/laptop.yaml
# A small model on the CPU. The decode pool grows under load and shrinks after half a minute of quiet.
format_version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
prefill: 1
decode: "1:2"
scale_down_delay: 30
max_model_len: 4096
kv_tokens: 16384
