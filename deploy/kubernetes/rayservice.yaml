# Llama 3.3 70B on KubeRay 1.6 or later. Push the image of deploy/Dockerfile, put its name below, then:
#   kubectl create secret generic baton --from-literal=HF_TOKEN=... --from-literal=BATON_API_KEY=...
#   kubectl apply -f deploy/kubernetes/rayservice.yaml
# The bounds surround 10 prefill and 3 decode workers, the best layout in this simulation:
#   baton plan meta-llama/Llama-3.3-70B-Instruct --gpu h100 --gpus 16 --trace AzureLLMInferenceTrace_conv.csv \
#     --slo-ttft-ms 1000 --slo-tpot-ms 50 --quantization fp8 --kv-cache-dtype fp8 --max-model-len 32768
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-models
spec:
  # Shared, so that the model is downloaded once. Add a storageClassName if the default class cannot be.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: baton
spec:
  serveConfigV2: |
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
          prefill: "4:16"  # Keep the quotes: a bare 4:16 may be read as 256.
          decode: "2:4"
          max_step_tokens: 8192
          scale_down_delay: 600
          max_model_len: 19456  # All that a prefill worker holds. With max_step_tokens: 2048, 32768 fits.
        deployments:
          - name: control-plane
            user_config: {}  # Bounds given here, such as {prefill: "8:16"}, apply with no restart.
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true  # A worker that has no GPUs to go to brings up a pod.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head holds the control plane and the router, and no worker.
        object-store-memory: "1000000000"  # No token or tensor passes through it.
      template:
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: ray-head
              image: &image registry.example.com/baton:0.1.0
              envFrom: &secrets
                - secretRef: {name: baton}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - &http {name: serve, containerPort: 8000}
                - &grpc {name: serve-grpc, containerPort: 9000}
              resources:
                requests: {cpu: "8", memory: 16Gi}
                limits: {memory: 16Gi}
              startupProbe: &ray-has-started
                httpGet: &ray-health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &ray-is-alive
                httpGet: *ray-health
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe:
                httpGet: *ray-health
                periodSeconds: 5
                timeoutSeconds: 5
              volumeMounts: &mounts
                - {name: models, mountPath: /models}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - &models
              name: models
              persistentVolumeClaim: {claimName: baton-models}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
    workerGroupSpecs:
      # A pod takes a whole node, so that NCCL can use NVLink between its workers as well as inside each.
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 3
        rayStartParams:
          object-store-memory: "1000000000"
        template:
          spec:
            securityContext: *pod-security
            terminationGracePeriodSeconds: 60
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                ports: [*http, *grpc]
                resources:
                  # For InfiniBand, add your device plugin's resource and the capability IPC_LOCK.
                  requests: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}
                startupProbe: *ray-has-started
                livenessProbe: *ray-is-alive
                readinessProbe:  # Whether this pod's proxy takes requests.
                  httpGet: {path: /-/healthz, port: 8000}
                  periodSeconds: 5
                  timeoutSeconds: 5
                volumeMounts: *mounts
            volumes:
              - *models
              - name: shared-memory  # NCCL's; the default of 64 MB is too little.
                emptyDir: {medium: Memory, sizeLimit: 16Gi}
