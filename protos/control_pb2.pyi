from protos import admin_pb2 as _admin_pb2
from protos import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Member(_message.Message):
    __slots__ = ("id", "role", "state", "node", "pids", "address", "profile", "generation", "flexible")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    PIDS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    FLEXIBLE_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    state: str
    node: str
    pids: _containers.RepeatedScalarFieldContainer[int]
    address: str
    profile: Profile
    generation: str
    flexible: bool
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., state: _Optional[str] = ..., node: _Optional[str] = ..., pids: _Optional[_Iterable[int]] = ..., address: _Optional[str] = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., generation: _Optional[str] = ..., flexible: bool = ...) -> None: ...

class ModelGeneration(_message.Message):
    __slots__ = ("id", "settings_json", "name", "commit", "tokenizer_commit", "weights", "draft_commit")
    ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_COMMIT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COMMIT_FIELD_NUMBER: _ClassVar[int]
    id: str
    settings_json: str
    name: str
    commit: str
    tokenizer_commit: str
    weights: str
    draft_commit: str
    def __init__(self, id: _Optional[str] = ..., settings_json: _Optional[str] = ..., name: _Optional[str] = ..., commit: _Optional[str] = ..., tokenizer_commit: _Optional[str] = ..., weights: _Optional[str] = ..., draft_commit: _Optional[str] = ...) -> None: ...

class Generations(_message.Message):
    __slots__ = ("serving", "next", "retiring", "paused", "served_names", "rollout")
    SERVING_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    RETIRING_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    serving: ModelGeneration
    next: ModelGeneration
    retiring: _containers.RepeatedCompositeFieldContainer[ModelGeneration]
    paused: bool
    served_names: _containers.RepeatedScalarFieldContainer[str]
    rollout: _admin_pb2.RolloutStatus
    def __init__(self, serving: _Optional[_Union[ModelGeneration, _Mapping]] = ..., next: _Optional[_Union[ModelGeneration, _Mapping]] = ..., retiring: _Optional[_Iterable[_Union[ModelGeneration, _Mapping]]] = ..., paused: bool = ..., served_names: _Optional[_Iterable[str]] = ..., rollout: _Optional[_Union[_admin_pb2.RolloutStatus, _Mapping]] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("generation", "serving")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    generation: ModelGeneration
    serving: bool
    def __init__(self, generation: _Optional[_Union[ModelGeneration, _Mapping]] = ..., serving: bool = ...) -> None: ...

class DeclareRequest(_message.Message):
    __slots__ = ("settings_json",)
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    settings_json: str
    def __init__(self, settings_json: _Optional[str] = ...) -> None: ...

class DeclareResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Profile(_message.Message):
    __slots__ = ("compatibility", "kv_pages_total", "device", "kernels", "max_batch_size", "max_step_tokens", "local_prefill_tokens", "speculation", "host_pages", "disk_pages", "disk_id")
    COMPATIBILITY_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_TOTAL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_FIELD_NUMBER: _ClassVar[int]
    HOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    DISK_PAGES_FIELD_NUMBER: _ClassVar[int]
    DISK_ID_FIELD_NUMBER: _ClassVar[int]
    compatibility: Compatibility
    kv_pages_total: int
    device: str
    kernels: str
    max_batch_size: int
    max_step_tokens: int
    local_prefill_tokens: int
    speculation: str
    host_pages: int
    disk_pages: int
    disk_id: str
    def __init__(self, compatibility: _Optional[_Union[Compatibility, _Mapping]] = ..., kv_pages_total: _Optional[int] = ..., device: _Optional[str] = ..., kernels: _Optional[str] = ..., max_batch_size: _Optional[int] = ..., max_step_tokens: _Optional[int] = ..., local_prefill_tokens: _Optional[int] = ..., speculation: _Optional[str] = ..., host_pages: _Optional[int] = ..., disk_pages: _Optional[int] = ..., disk_id: _Optional[str] = ...) -> None: ...

class Compatibility(_message.Message):
    __slots__ = ("protocol_version", "dtype", "page_size", "max_model_len", "model_config", "weights", "kv_cache", "quantization")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MODEL_CONFIG_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    dtype: str
    page_size: int
    max_model_len: int
    model_config: str
    weights: str
    kv_cache: str
    quantization: str
    def __init__(self, protocol_version: _Optional[int] = ..., dtype: _Optional[str] = ..., page_size: _Optional[int] = ..., max_model_len: _Optional[int] = ..., model_config: _Optional[str] = ..., weights: _Optional[str] = ..., kv_cache: _Optional[str] = ..., quantization: _Optional[str] = ...) -> None: ...

class RegisterResponse(_message.Message):
    __slots__ = ("state",)
    STATE_FIELD_NUMBER: _ClassVar[int]
    state: str
    def __init__(self, state: _Optional[str] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("id", "load")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    id: str
    load: _worker_pb2.Load
    def __init__(self, id: _Optional[str] = ..., load: _Optional[_Union[_worker_pb2.Load, _Mapping]] = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ("state", "role")
    STATE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    state: str
    role: str
    def __init__(self, state: _Optional[str] = ..., role: _Optional[str] = ...) -> None: ...

class DeregisterRequest(_message.Message):
    __slots__ = ("id", "failure")
    ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    id: str
    failure: str
    def __init__(self, id: _Optional[str] = ..., failure: _Optional[str] = ...) -> None: ...

class DeregisterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Membership(_message.Message):
    __slots__ = ("members", "failures", "pools", "decisions", "generations", "control_plane_id")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_PLANE_ID_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[Member]
    failures: _containers.RepeatedCompositeFieldContainer[DeregisterRequest]
    pools: _containers.RepeatedCompositeFieldContainer[_admin_pb2.PoolStatus]
    decisions: _containers.RepeatedCompositeFieldContainer[_admin_pb2.ScalingDecision]
    generations: Generations
    control_plane_id: str
    def __init__(self, members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[DeregisterRequest, _Mapping]]] = ..., pools: _Optional[_Iterable[_Union[_admin_pb2.PoolStatus, _Mapping]]] = ..., decisions: _Optional[_Iterable[_Union[_admin_pb2.ScalingDecision, _Mapping]]] = ..., generations: _Optional[_Union[Generations, _Mapping]] = ..., control_plane_id: _Optional[str] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("members", "loads", "failures", "pools", "decisions", "generations")
    class LoadsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _worker_pb2.Load
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_worker_pb2.Load, _Mapping]] = ...) -> None: ...
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[Member]
    loads: _containers.MessageMap[str, _worker_pb2.Load]
    failures: _containers.RepeatedCompositeFieldContainer[DeregisterRequest]
    pools: _containers.RepeatedCompositeFieldContainer[_admin_pb2.PoolStatus]
    decisions: _containers.RepeatedCompositeFieldContainer[_admin_pb2.ScalingDecision]
    generations: Generations
    def __init__(self, members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., loads: _Optional[_Mapping[str, _worker_pb2.Load]] = ..., failures: _Optional[_Iterable[_Union[DeregisterRequest, _Mapping]]] = ..., pools: _Optional[_Iterable[_Union[_admin_pb2.PoolStatus, _Mapping]]] = ..., decisions: _Optional[_Iterable[_Union[_admin_pb2.ScalingDecision, _Mapping]]] = ..., generations: _Optional[_Union[Generations, _Mapping]] = ...) -> None: ...

class ScalingRecord(_message.Message):
    __slots__ = ("pools", "decisions", "configured", "rollouts")
    class ConfiguredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    POOLS_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    CONFIGURED_FIELD_NUMBER: _ClassVar[int]
    ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    pools: _containers.RepeatedCompositeFieldContainer[_admin_pb2.PoolStatus]
    decisions: _containers.RepeatedCompositeFieldContainer[_admin_pb2.ScalingDecision]
    configured: _containers.ScalarMap[str, str]
    rollouts: RolloutRecord
    def __init__(self, pools: _Optional[_Iterable[_Union[_admin_pb2.PoolStatus, _Mapping]]] = ..., decisions: _Optional[_Iterable[_Union[_admin_pb2.ScalingDecision, _Mapping]]] = ..., configured: _Optional[_Mapping[str, str]] = ..., rollouts: _Optional[_Union[RolloutRecord, _Mapping]] = ...) -> None: ...

class RolloutRecord(_message.Message):
    __slots__ = ("generations", "declared_json", "checking_json", "keeps_name", "pools")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PoolRollout
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PoolRollout, _Mapping]] = ...) -> None: ...
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    DECLARED_JSON_FIELD_NUMBER: _ClassVar[int]
    CHECKING_JSON_FIELD_NUMBER: _ClassVar[int]
    KEEPS_NAME_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    generations: Generations
    declared_json: str
    checking_json: str
    keeps_name: bool
    pools: _containers.MessageMap[str, PoolRollout]
    def __init__(self, generations: _Optional[_Union[Generations, _Mapping]] = ..., declared_json: _Optional[str] = ..., checking_json: _Optional[str] = ..., keeps_name: bool = ..., pools: _Optional[_Mapping[str, PoolRollout]] = ...) -> None: ...

class PoolRollout(_message.Message):
    __slots__ = ("wanted", "cramped", "ready_before", "least_replicas")
    WANTED_FIELD_NUMBER: _ClassVar[int]
    CRAMPED_FIELD_NUMBER: _ClassVar[int]
    READY_BEFORE_FIELD_NUMBER: _ClassVar[int]
    LEAST_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    wanted: int
    cramped: bool
    ready_before: int
    least_replicas: int
    def __init__(self, wanted: _Optional[int] = ..., cramped: bool = ..., ready_before: _Optional[int] = ..., least_replicas: _Optional[int] = ...) -> None: ...
