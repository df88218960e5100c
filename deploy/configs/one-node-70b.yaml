# baton serve --config deploy/configs/one-node-70b.yaml
# One node with eight 80 GB GPUs. Set BATON_API_KEY and HF_TOKEN first.
# For chat, this layout had the most simulated goodput. Plan again for your own workload:
#   baton plan meta-llama/Llama-3.3-70B-Instruct --gpu h100 --gpus 8 --trace AzureLLMInferenceTrace_conv.csv \
#     --slo-ttft-ms 1000 --slo-tpot-ms 50 --quantization fp8 --kv-cache-dtype fp8 --max-model-len 32768
format_version: 1
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
quantization: fp8
kv_cache_dtype: fp8
prefill: 4
decode: 2
prefill_tp: 1
decode_tp: 2
max_step_tokens: 2048
max_batch_size: 512
max_model_len: 32768
host: 0.0.0.0
