from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClusterStatus(_message.Message):
    __slots__ = ("model", "workers", "waiting_for_worker", "max_model_len", "pools", "decisions", "generation", "rollout", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_WORKER_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    model: str
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    waiting_for_worker: int
    max_model_len: int
    pools: _containers.RepeatedCompositeFieldContainer[PoolStatus]
    decisions: _containers.RepeatedCompositeFieldContainer[ScalingDecision]
    generation: str
    rollout: RolloutStatus
    settings: _containers.ScalarMap[str, str]
    def __init__(self, model: _Optional[str] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., waiting_for_worker: _Optional[int] = ..., max_model_len: _Optional[int] = ..., pools: _Optional[_Iterable[_Union[PoolStatus, _Mapping]]] = ..., decisions: _Optional[_Iterable[_Union[ScalingDecision, _Mapping]]] = ..., generation: _Optional[str] = ..., rollout: _Optional[_Union[RolloutStatus, _Mapping]] = ..., settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class RolloutRequest(_message.Message):
    __slots__ = ("model", "revision", "speculate")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    SPECULATE_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    speculate: str
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., speculate: _Optional[str] = ...) -> None: ...

class RolloutStatus(_message.Message):
    __slots__ = ("number", "model", "state", "detail", "generation", "commit")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    number: int
    model: str
    state: str
    detail: str
    generation: str
    commit: str
    def __init__(self, number: _Optional[int] = ..., model: _Optional[str] = ..., state: _Optional[str] = ..., detail: _Optional[str] = ..., generation: _Optional[str] = ..., commit: _Optional[str] = ...) -> None: ...

class PoolStatus(_message.Message):
    __slots__ = ("role", "min_workers", "max_workers", "target_workers", "unplaced_workers", "unplaced_reason", "demand", "start_failure")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    MIN_WORKERS_FIELD_NUMBER: _ClassVar[int]
    MAX_WORKERS_FIELD_NUMBER: _ClassVar[int]
    TARGET_WORKERS_FIELD_NUMBER: _ClassVar[int]
    UNPLACED_WORKERS_FIELD_NUMBER: _ClassVar[int]
    UNPLACED_REASON_FIELD_NUMBER: _ClassVar[int]
    DEMAND_FIELD_NUMBER: _ClassVar[int]
    START_FAILURE_FIELD_NUMBER: _ClassVar[int]
    role: str
    min_workers: int
    max_workers: int
    target_workers: int
    unplaced_workers: int
    unplaced_reason: str
    demand: float
    start_failure: str
    def __init__(self, role: _Optional[str] = ..., min_workers: _Optional[int] = ..., max_workers: _Optional[int] = ..., target_workers: _Optional[int] = ..., unplaced_workers: _Optional[int] = ..., unplaced_reason: _Optional[str] = ..., demand: _Optional[float] = ..., start_failure: _Optional[str] = ...) -> None: ...

class ScalingDecision(_message.Message):
    __slots__ = ("number", "unix_time", "role", "from_workers", "to_workers", "reason")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    UNIX_TIME_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    FROM_WORKERS_FIELD_NUMBER: _ClassVar[int]
    TO_WORKERS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    number: int
    unix_time: float
    role: str
    from_workers: int
    to_workers: int
    reason: str
    def __init__(self, number: _Optional[int] = ..., unix_time: _Optional[float] = ..., role: _Optional[str] = ..., from_workers: _Optional[int] = ..., to_workers: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("id", "role", "state", "node", "tp", "pids", "waiting", "running", "kv_pages_held", "kv_pages_total", "device", "dtype", "kernels", "kv_pages_cached", "kv_channels", "weights", "generation")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    TP_FIELD_NUMBER: _ClassVar[int]
    PIDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_HELD_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_TOTAL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_CACHED_FIELD_NUMBER: _ClassVar[int]
    KV_CHANNELS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    state: str
    node: str
    tp: int
    pids: _containers.RepeatedScalarFieldContainer[int]
    waiting: int
    running: int
    kv_pages_held: int
    kv_pages_total: int
    device: str
    dtype: str
    kernels: str
    kv_pages_cached: int
    kv_channels: _containers.RepeatedCompositeFieldContainer[KvChannel]
    weights: str
    generation: str
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., state: _Optional[str] = ..., node: _Optional[str] = ..., tp: _Optional[int] = ..., pids: _Optional[_Iterable[int]] = ..., waiting: _Optional[int] = ..., running: _Optional[int] = ..., kv_pages_held: _Optional[int] = ..., kv_pages_total: _Optional[int] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., kernels: _Optional[str] = ..., kv_pages_cached: _Optional[int] = ..., kv_channels: _Optional[_Iterable[_Union[KvChannel, _Mapping]]] = ..., weights: _Optional[str] = ..., generation: _Optional[str] = ...) -> None: ...

class KvChannel(_message.Message):
    __slots__ = ("peer", "rank", "peer_rank", "transport", "fallback")
    PEER_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PEER_RANK_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    peer: str
    rank: int
    peer_rank: int
    transport: str
    fallback: str
    def __init__(self, peer: _Optional[str] = ..., rank: _Optional[int] = ..., peer_rank: _Optional[int] = ..., transport: _Optional[str] = ..., fallback: _Optional[str] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("worker_id",)
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    def __init__(self, worker_id: _Optional[str] = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("role", "size")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    role: str
    size: str
    def __init__(self, role: _Optional[str] = ..., size: _Optional[str] = ...) -> None: ...
