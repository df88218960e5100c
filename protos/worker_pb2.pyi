from protos import admin_pb2 as _admin_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Fallback(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FALLBACK_NONE: _ClassVar[Fallback]
    FALLBACK_DISABLED: _ClassVar[Fallback]
    FALLBACK_SHARED_GPU: _ClassVar[Fallback]
    FALLBACK_NO_ROOM: _ClassVar[Fallback]
    FALLBACK_NCCL_FAILED: _ClassVar[Fallback]
FALLBACK_NONE: Fallback
FALLBACK_DISABLED: Fallback
FALLBACK_SHARED_GPU: Fallback
FALLBACK_NO_ROOM: Fallback
FALLBACK_NCCL_FAILED: Fallback

class Commands(_message.Message):
    __slots__ = ("submits", "cancels", "renewals", "local_prefills", "recalls", "serial")
    SUBMITS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    RENEWALS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_PREFILLS_FIELD_NUMBER: _ClassVar[int]
    RECALLS_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    submits: _containers.RepeatedCompositeFieldContainer[Submit]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    renewals: _containers.RepeatedScalarFieldContainer[int]
    local_prefills: _containers.RepeatedScalarFieldContainer[int]
    recalls: _containers.RepeatedScalarFieldContainer[int]
    serial: int
    def __init__(self, submits: _Optional[_Iterable[_Union[Submit, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ..., renewals: _Optional[_Iterable[int]] = ..., local_prefills: _Optional[_Iterable[int]] = ..., recalls: _Optional[_Iterable[int]] = ..., serial: _Optional[int] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("attempt_id", "token_ids", "max_tokens", "stop_ids", "sampling", "awaits_kv", "destination", "logits_processing", "answer_start", "top_logprobs", "prompt_top_logprobs", "cache_salt", "background", "local_prefill_up_to", "second_text_start")
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    AWAITS_KV_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    LOGITS_PROCESSING_FIELD_NUMBER: _ClassVar[int]
    ANSWER_START_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    LOCAL_PREFILL_UP_TO_FIELD_NUMBER: _ClassVar[int]
    SECOND_TEXT_START_FIELD_NUMBER: _ClassVar[int]
    attempt_id: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    stop_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling: SamplingSpec
    awaits_kv: bool
    destination: Destination
    logits_processing: LogitsProcessingSpec
    answer_start: int
    top_logprobs: int
    prompt_top_logprobs: int
    cache_salt: bytes
    background: bool
    local_prefill_up_to: int
    second_text_start: int
    def __init__(self, attempt_id: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., stop_ids: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[SamplingSpec, _Mapping]] = ..., awaits_kv: bool = ..., destination: _Optional[_Union[Destination, _Mapping]] = ..., logits_processing: _Optional[_Union[LogitsProcessingSpec, _Mapping]] = ..., answer_start: _Optional[int] = ..., top_logprobs: _Optional[int] = ..., prompt_top_logprobs: _Optional[int] = ..., cache_salt: _Optional[bytes] = ..., background: bool = ..., local_prefill_up_to: _Optional[int] = ..., second_text_start: _Optional[int] = ...) -> None: ...

class LogitsProcessingSpec(_message.Message):
    __slots__ = ("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens", "grammar")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    grammar: str
    def __init__(self, presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., grammar: _Optional[str] = ...) -> None: ...

class SamplingSpec(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class Destination(_message.Message):
    __slots__ = ("worker_id", "address", "held_tokens")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HELD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    address: str
    held_tokens: int
    def __init__(self, worker_id: _Optional[str] = ..., address: _Optional[str] = ..., held_tokens: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("admitted", "attempt_ids", "positions", "token_ids", "failures", "logprobs", "cached_tokens", "kv_received", "returned", "capacity", "vectors")
    class CachedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class VectorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    admitted: _containers.RepeatedScalarFieldContainer[int]
    attempt_ids: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    cached_tokens: _containers.ScalarMap[int, int]
    kv_received: _containers.RepeatedScalarFieldContainer[int]
    returned: _containers.RepeatedScalarFieldContainer[int]
    capacity: Capacity
    vectors: _containers.ScalarMap[int, bytes]
    def __init__(self, admitted: _Optional[_Iterable[int]] = ..., attempt_ids: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., cached_tokens: _Optional[_Mapping[int, int]] = ..., kv_received: _Optional[_Iterable[int]] = ..., returned: _Optional[_Iterable[int]] = ..., capacity: _Optional[_Union[Capacity, _Mapping]] = ..., vectors: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Capacity(_message.Message):
    __slots__ = ("serial", "classes", "expected_answer_tokens")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_ANSWER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    serial: int
    classes: _containers.RepeatedCompositeFieldContainer[ClassCapacity]
    expected_answer_tokens: int
    def __init__(self, serial: _Optional[int] = ..., classes: _Optional[_Iterable[_Union[ClassCapacity, _Mapping]]] = ..., expected_answer_tokens: _Optional[int] = ...) -> None: ...

class ClassCapacity(_message.Message):
    __slots__ = ("prompt_tokens", "output_tokens", "free_kv_tokens", "free_batch_slots", "waiting", "streams")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FREE_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FREE_BATCH_SLOTS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    output_tokens: int
    free_kv_tokens: int
    free_batch_slots: int
    waiting: int
    streams: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., free_kv_tokens: _Optional[int] = ..., free_batch_slots: _Optional[int] = ..., waiting: _Optional[int] = ..., streams: _Optional[int] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("attempt_id", "position", "logprob", "top_ids", "top_logprobs")
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    attempt_id: int
    position: int
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, attempt_id: _Optional[int] = ..., position: _Optional[int] = ..., logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("attempt_id", "reason", "invalid")
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    attempt_id: int
    reason: str
    invalid: bool
    def __init__(self, attempt_id: _Optional[int] = ..., reason: _Optional[str] = ..., invalid: bool = ...) -> None: ...

class InspectRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Load(_message.Message):
    __slots__ = ("waiting", "running", "kv_pages_held", "open_transfers", "counters", "resident_memory_bytes", "open_files", "kv_pages_cached", "reserved", "kv_pages_reserved", "reserving", "reserving_tokens", "queued_prompt_tokens", "generating", "turns", "kv_pages_lacking", "kv_channels")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    WAITING_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_HELD_FIELD_NUMBER: _ClassVar[int]
    OPEN_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    OPEN_FILES_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_CACHED_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_RESERVED_FIELD_NUMBER: _ClassVar[int]
    RESERVING_FIELD_NUMBER: _ClassVar[int]
    RESERVING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATING_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_LACKING_FIELD_NUMBER: _ClassVar[int]
    KV_CHANNELS_FIELD_NUMBER: _ClassVar[int]
    waiting: int
    running: int
    kv_pages_held: int
    open_transfers: int
    counters: _containers.ScalarMap[str, float]
    resident_memory_bytes: int
    open_files: int
    kv_pages_cached: int
    reserved: int
    kv_pages_reserved: int
    reserving: int
    reserving_tokens: int
    queued_prompt_tokens: int
    generating: int
    turns: int
    kv_pages_lacking: int
    kv_channels: _containers.RepeatedCompositeFieldContainer[_admin_pb2.KvChannel]
    def __init__(self, waiting: _Optional[int] = ..., running: _Optional[int] = ..., kv_pages_held: _Optional[int] = ..., open_transfers: _Optional[int] = ..., counters: _Optional[_Mapping[str, float]] = ..., resident_memory_bytes: _Optional[int] = ..., open_files: _Optional[int] = ..., kv_pages_cached: _Optional[int] = ..., reserved: _Optional[int] = ..., kv_pages_reserved: _Optional[int] = ..., reserving: _Optional[int] = ..., reserving_tokens: _Optional[int] = ..., queued_prompt_tokens: _Optional[int] = ..., generating: _Optional[int] = ..., turns: _Optional[int] = ..., kv_pages_lacking: _Optional[int] = ..., kv_channels: _Optional[_Iterable[_Union[_admin_pb2.KvChannel, _Mapping]]] = ...) -> None: ...

class PeersRequest(_message.Message):
    __slots__ = ("addresses",)
    class AddressesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.ScalarMap[str, str]
    def __init__(self, addresses: _Optional[_Mapping[str, str]] = ...) -> None: ...

class PeersReply(_message.Message):
    __slots__ = ("unconnected", "refusal", "pausing")
    UNCONNECTED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    PAUSING_FIELD_NUMBER: _ClassVar[int]
    unconnected: _containers.RepeatedScalarFieldContainer[str]
    refusal: str
    pausing: bool
    def __init__(self, unconnected: _Optional[_Iterable[str]] = ..., refusal: _Optional[str] = ..., pausing: bool = ...) -> None: ...

class PeerMessage(_message.Message):
    __slots__ = ("offer", "terms", "connect", "chunk", "confirm", "close")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    CONNECT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    offer: Offer
    terms: Terms
    connect: Fallback
    chunk: KvChunk
    confirm: bool
    close: str
    def __init__(self, offer: _Optional[_Union[Offer, _Mapping]] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ..., connect: _Optional[_Union[Fallback, str]] = ..., chunk: _Optional[_Union[KvChunk, _Mapping]] = ..., confirm: bool = ..., close: _Optional[str] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("decode_id", "prefill_id", "gpu_ids", "busy", "nccl_only")
    DECODE_ID_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ID_FIELD_NUMBER: _ClassVar[int]
    GPU_IDS_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    NCCL_ONLY_FIELD_NUMBER: _ClassVar[int]
    decode_id: str
    prefill_id: str
    gpu_ids: _containers.RepeatedScalarFieldContainer[str]
    busy: bool
    nccl_only: bool
    def __init__(self, decode_id: _Optional[str] = ..., prefill_id: _Optional[str] = ..., gpu_ids: _Optional[_Iterable[str]] = ..., busy: bool = ..., nccl_only: bool = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("tp", "store_address", "fallback", "refused")
    TP_FIELD_NUMBER: _ClassVar[int]
    STORE_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    tp: int
    store_address: str
    fallback: Fallback
    refused: bool
    def __init__(self, tp: _Optional[int] = ..., store_address: _Optional[str] = ..., fallback: _Optional[_Union[Fallback, str]] = ..., refused: bool = ...) -> None: ...

class KvChunk(_message.Message):
    __slots__ = ("attempt_id", "start", "token_count", "next_token", "group")
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNT_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    attempt_id: int
    start: int
    token_count: int
    next_token: int
    group: int
    def __init__(self, attempt_id: _Optional[int] = ..., start: _Optional[int] = ..., token_count: _Optional[int] = ..., next_token: _Optional[int] = ..., group: _Optional[int] = ...) -> None: ...
