# baton serve --config deploy/configs/one-node-70b.yaml
# One node with eight 80 GB GPUs. Set BATON_API_KEY and HF_TOKEN first.
# For chat on one node, colocated workers had the most simulated goodput. Plan again for your own workload:
#   baton plan meta-llama/Llama-3.3-70B-Instruct --gpu h100 --gpus 8 --trace AzureLLMInferenceTrace_conv.csv \
#     --slo-ttft-ms 1000 --slo-tpot-ms 50 --effort 0.25
format_version: 1
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
colocated: 2
tp: 4
max_step_tokens: 512
max_model_len: 32768
host: 0.0.0.0
