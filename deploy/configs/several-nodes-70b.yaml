# baton serve --config deploy/configs/several-nodes-70b.yaml --ray-address HEAD:6379
# Two or three nodes with eight 80 GB GPUs each. Set BATON_API_KEY first, and HF_TOKEN on every node.
# The bounds surround 6 prefill workers and 1 decode worker, the best disaggregated layout in this simulation:
#   baton plan meta-llama/Llama-3.3-70B-Instruct --gpu h100 --gpus 16 --trace AzureLLMInferenceTrace_conv.csv \
#     --slo-ttft-ms 1000 --slo-tpot-ms 50 --effort 0.25
format_version: 1
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
tp: 2
decode_tp: 4
prefill: "4:8"
decode: "1:2"
max_batch_size: 512
scale_down_delay: 600  # A worker takes minutes to load, so keep it through a lull.
max_model_len: 32768
routers: 2
host: 0.0.0.0
# interface: ib0  # if the fast network is not the one that Ray uses
