colocated: "0:2"
batching: dynamic
batch-wait: 0.1
kv_tokens:
