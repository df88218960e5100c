from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PendingRequests(_message.Message):
    __slots__ = ("requests", "prompt_tokens")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    prompt_tokens: int
    def __init__(self, requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ...) -> None: ...

class RouterState(_message.Message):
    __slots__ = ("id", "unstarted", "pending", "pending_by_role", "resident_memory_bytes", "open_files", "models")
    class PendingByRoleEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PendingRequests
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PendingRequests, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    UNSTARTED_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    PENDING_BY_ROLE_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    OPEN_FILES_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    id: str
    unstarted: int
    pending: int
    pending_by_role: _containers.MessageMap[str, PendingRequests]
    resident_memory_bytes: int
    open_files: int
    models: RouterModels
    def __init__(self, id: _Optional[str] = ..., unstarted: _Optional[int] = ..., pending: _Optional[int] = ..., pending_by_role: _Optional[_Mapping[str, PendingRequests]] = ..., resident_memory_bytes: _Optional[int] = ..., open_files: _Optional[int] = ..., models: _Optional[_Union[RouterModels, _Mapping]] = ...) -> None: ...

class RouterModels(_message.Message):
    __slots__ = ("loaded", "in_use", "failures")
    class FailuresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LOADED_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    loaded: _containers.RepeatedScalarFieldContainer[str]
    in_use: _containers.RepeatedScalarFieldContainer[str]
    failures: _containers.ScalarMap[str, str]
    def __init__(self, loaded: _Optional[_Iterable[str]] = ..., in_use: _Optional[_Iterable[str]] = ..., failures: _Optional[_Mapping[str, str]] = ...) -> None: ...

class CounterTotals(_message.Message):
    __slots__ = ("series",)
    class SeriesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SERIES_FIELD_NUMBER: _ClassVar[int]
    series: _containers.ScalarMap[str, float]
    def __init__(self, series: _Optional[_Mapping[str, float]] = ...) -> None: ...

class AggregatedCounters(_message.Message):
    __slots__ = ("sources", "retired", "retirements")
    class SourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: CounterTotals
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[CounterTotals, _Mapping]] = ...) -> None: ...
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    RETIREMENTS_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.MessageMap[str, CounterTotals]
    retired: CounterTotals
    retirements: int
    def __init__(self, sources: _Optional[_Mapping[str, CounterTotals]] = ..., retired: _Optional[_Union[CounterTotals, _Mapping]] = ..., retirements: _Optional[int] = ...) -> None: ...

class RouterReport(_message.Message):
    __slots__ = ("state", "totals", "counters", "deregister")
    STATE_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    DEREGISTER_FIELD_NUMBER: _ClassVar[int]
    state: RouterState
    totals: CounterTotals
    counters: AggregatedCounters
    deregister: bool
    def __init__(self, state: _Optional[_Union[RouterState, _Mapping]] = ..., totals: _Optional[_Union[CounterTotals, _Mapping]] = ..., counters: _Optional[_Union[AggregatedCounters, _Mapping]] = ..., deregister: bool = ...) -> None: ...

class RouterReply(_message.Message):
    __slots__ = ("control_plane_id", "routers", "counters", "settled")
    CONTROL_PLANE_ID_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    control_plane_id: str
    routers: _containers.RepeatedCompositeFieldContainer[RouterState]
    counters: AggregatedCounters
    settled: bool
    def __init__(self, control_plane_id: _Optional[str] = ..., routers: _Optional[_Iterable[_Union[RouterState, _Mapping]]] = ..., counters: _Optional[_Union[AggregatedCounters, _Mapping]] = ..., settled: bool = ...) -> None: ...
