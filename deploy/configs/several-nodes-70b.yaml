# baton serve --config deploy/configs/several-nodes-70b.yaml --ray-address HEAD:6379
# Two or three nodes with eight 80 GB GPUs each. Set BATON_API_KEY first, and HF_TOKEN on every node.
# The bounds surround 10 prefill and 3 decode workers, the best layout in this simulation:
#   baton plan meta-llama/Llama-3.3-70B-Instruct --gpu h100 --gpus 16 --trace AzureLLMInferenceTrace_conv.csv \
#     --slo-ttft-ms 1000 --slo-tpot-ms 50 --quantization fp8 --kv-cache-dtype fp8 --max-model-len 32768
format_version: 1
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
quantization: fp8
kv_cache_dtype: fp8
prefill_tp: 1
decode_tp: 2
prefill: "8:16"
decode: "2:4"
max_step_tokens: 8192
scale_down_delay: 600  # A worker takes minutes to load, so keep it through a lull.
max_model_len: 19456  # All that a prefill worker holds. With max_step_tokens: 2048, 32768 fits.
routers: 2
host: 0.0.0.0
# interface: ib0  # if the fast network is not the one that Ray uses
