# baton serve --config deploy/configs/several-nodes-70b.yaml --ray-address HEAD:6379
# Two or three nodes with eight 80 GB GPUs each. Set BATON_API_KEY first, and HF_TOKEN on every node.
format_version: 1
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
tp: 2
prefill: "2:4"
decode: "4:8"
scale_down_delay: 600  # A worker takes minutes to load, so keep it through a lull.
max_model_len: 32768
routers: 2
host: 0.0.0.0
# interface: ib0  # if the fast network is not the one that Ray uses
