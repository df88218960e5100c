# serve deploy deploy/configs/serve-70b.yaml
# The cluster of several-nodes-70b.yaml, kept running by Ray Serve and reached through its proxies.
# Start Ray on every node with BATON_API_KEY and HF_TOKEN in its environment.
# The bounds surround 6 prefill workers and 1 decode worker, the best disaggregated layout in this simulation:
#   baton plan meta-llama/Llama-3.3-70B-Instruct --gpu h100 --gpus 16 --trace AzureLLMInferenceTrace_conv.csv \
#     --slo-ttft-ms 1000 --slo-tpot-ms 50 --effort 0.25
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
    args:  # Any change here restarts every replica.
      model: meta-llama/Llama-3.3-70B-Instruct
      device: cuda
      tp: 2
      decode_tp: 4
      prefill: "4:8"  # Keep the quotes: to Serve's YAML reader, a bare 4:8 is 248.
      decode: "1:2"
      max_batch_size: 512
      scale_down_delay: 600
      max_model_len: 32768
      routers: 2
    deployments:
      - name: control-plane
        user_config: {}  # Bounds given here, such as {decode: "2:3"}, apply with no restart.
