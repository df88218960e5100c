# serve deploy deploy/configs/serve-70b.yaml
# The cluster of several-nodes-70b.yaml, kept running by Ray Serve and reached through its proxies.
# Start Ray on every node with BATON_API_KEY, HF_TOKEN and RAY_SERVE_GRPC_MAX_MESSAGE_SIZE=8388608 in its
# environment. Without the last, Serve's gRPC proxy reads messages of 2 GiB before the key is checked.
# The bounds surround 10 prefill and 3 decode workers, the best layout in this simulation:
#   baton plan meta-llama/Llama-3.3-70B-Instruct --gpu h100 --gpus 16 --trace AzureLLMInferenceTrace_conv.csv \
#     --slo-ttft-ms 1000 --slo-tpot-ms 50 --quantization fp8 --kv-cache-dtype fp8 --max-model-len 32768
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
grpc_options:
  port: 9000
  grpc_servicer_functions:
    - protos.inference_pb2_grpc.add_InferenceServicer_to_server
logging_config:
  enable_access_log: false
applications:
  - name: baton
    route_prefix: /
    import_path: deploy.app:build
    args:  # A change to the model's settings rolls it out. Any other restarts every replica.
      model: meta-llama/Llama-3.3-70B-Instruct
      device: cuda
      quantization: fp8
      kv_cache_dtype: fp8
      prefill_tp: 1
      decode_tp: 2
      prefill: "8:16"  # Keep the quotes: to Serve's YAML reader, a bare 8:16 is 496.
      decode: "2:4"
      max_step_tokens: 8192
      scale_down_delay: 600
      max_model_len: 19456  # All that a prefill worker holds. With max_step_tokens: 2048, 32768 fits.
      routers: 2
    deployments:
      - name: control-plane
        user_config: {}  # Bounds given here, such as {decode: "3:4"}, apply with no restart.
