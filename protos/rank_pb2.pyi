from protos import control_pb2 as _control_pb2
from protos import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RankLaunch(_message.Message):
    __slots__ = ("worker_id", "role", "rank", "settings_json", "device", "sharers", "host", "order_fds", "transfer_fds", "shared_cores")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SHARERS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ORDER_FDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FDS_FIELD_NUMBER: _ClassVar[int]
    SHARED_CORES_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    role: str
    rank: int
    settings_json: str
    device: str
    sharers: int
    host: str
    order_fds: _containers.RepeatedScalarFieldContainer[int]
    transfer_fds: _containers.RepeatedScalarFieldContainer[int]
    shared_cores: int
    def __init__(self, worker_id: _Optional[str] = ..., role: _Optional[str] = ..., rank: _Optional[int] = ..., settings_json: _Optional[str] = ..., device: _Optional[str] = ..., sharers: _Optional[int] = ..., host: _Optional[str] = ..., order_fds: _Optional[_Iterable[int]] = ..., transfer_fds: _Optional[_Iterable[int]] = ..., shared_cores: _Optional[int] = ...) -> None: ...

class RankStarted(_message.Message):
    __slots__ = ("failure", "address", "profile")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    failure: str
    address: str
    profile: _control_pb2.Profile
    def __init__(self, failure: _Optional[str] = ..., address: _Optional[str] = ..., profile: _Optional[_Union[_control_pb2.Profile, _Mapping]] = ...) -> None: ...

class Orders(_message.Message):
    __slots__ = ("operations", "batch")
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    operations: _containers.RepeatedCompositeFieldContainer[Operation]
    batch: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, operations: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ..., batch: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("id", "gather", "scatter", "connect", "transfer", "close", "save", "fetch", "restore")
    ID_FIELD_NUMBER: _ClassVar[int]
    GATHER_FIELD_NUMBER: _ClassVar[int]
    SCATTER_FIELD_NUMBER: _ClassVar[int]
    CONNECT_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    id: int
    gather: Copy
    scatter: Copy
    connect: Connect
    transfer: Transfer
    close: int
    save: PageCopy
    fetch: PageCopy
    restore: PageCopy
    def __init__(self, id: _Optional[int] = ..., gather: _Optional[_Union[Copy, _Mapping]] = ..., scatter: _Optional[_Union[Copy, _Mapping]] = ..., connect: _Optional[_Union[Connect, _Mapping]] = ..., transfer: _Optional[_Union[Transfer, _Mapping]] = ..., close: _Optional[int] = ..., save: _Optional[_Union[PageCopy, _Mapping]] = ..., fetch: _Optional[_Union[PageCopy, _Mapping]] = ..., restore: _Optional[_Union[PageCopy, _Mapping]] = ...) -> None: ...

class PageCopy(_message.Message):
    __slots__ = ("pool", "offset", "pages", "slots")
    POOL_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    pool: int
    offset: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, pool: _Optional[int] = ..., offset: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ..., slots: _Optional[_Iterable[int]] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("offset", "slots", "group")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    offset: int
    slots: _containers.RepeatedScalarFieldContainer[int]
    group: int
    def __init__(self, offset: _Optional[int] = ..., slots: _Optional[_Iterable[int]] = ..., group: _Optional[int] = ...) -> None: ...

class Connect(_message.Message):
    __slots__ = ("connection_id", "peer_tp", "store_address", "nccl", "sends")
    CONNECTION_ID_FIELD_NUMBER: _ClassVar[int]
    PEER_TP_FIELD_NUMBER: _ClassVar[int]
    STORE_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NCCL_FIELD_NUMBER: _ClassVar[int]
    SENDS_FIELD_NUMBER: _ClassVar[int]
    connection_id: int
    peer_tp: int
    store_address: str
    nccl: bool
    sends: bool
    def __init__(self, connection_id: _Optional[int] = ..., peer_tp: _Optional[int] = ..., store_address: _Optional[str] = ..., nccl: bool = ..., sends: bool = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("connection_id", "peer_tp", "offset", "token_count", "group", "sends")
    CONNECTION_ID_FIELD_NUMBER: _ClassVar[int]
    PEER_TP_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SENDS_FIELD_NUMBER: _ClassVar[int]
    connection_id: int
    peer_tp: int
    offset: int
    token_count: int
    group: int
    sends: bool
    def __init__(self, connection_id: _Optional[int] = ..., peer_tp: _Optional[int] = ..., offset: _Optional[int] = ..., token_count: _Optional[int] = ..., group: _Optional[int] = ..., sends: bool = ...) -> None: ...

class OperationEnded(_message.Message):
    __slots__ = ("id", "failure")
    ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    id: int
    failure: str
    def __init__(self, id: _Optional[int] = ..., failure: _Optional[str] = ...) -> None: ...

class Store(_message.Message):
    __slots__ = ("buffer_id", "slots", "group")
    BUFFER_ID_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    buffer_id: int
    slots: _containers.RepeatedScalarFieldContainer[int]
    group: int
    def __init__(self, buffer_id: _Optional[int] = ..., slots: _Optional[_Iterable[int]] = ..., group: _Optional[int] = ...) -> None: ...

class Send(_message.Message):
    __slots__ = ("send_id", "attempt_id", "start", "slots", "destination", "next_token", "offset", "group")
    SEND_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    send_id: int
    attempt_id: int
    start: int
    slots: _containers.RepeatedScalarFieldContainer[int]
    destination: _worker_pb2.Destination
    next_token: int
    offset: int
    group: int
    def __init__(self, send_id: _Optional[int] = ..., attempt_id: _Optional[int] = ..., start: _Optional[int] = ..., slots: _Optional[_Iterable[int]] = ..., destination: _Optional[_Union[_worker_pb2.Destination, _Mapping]] = ..., next_token: _Optional[int] = ..., offset: _Optional[int] = ..., group: _Optional[int] = ...) -> None: ...

class TransferEvent(_message.Message):
    __slots__ = ("received", "sent")
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    received: ChunkReceived
    sent: ChunkSent
    def __init__(self, received: _Optional[_Union[ChunkReceived, _Mapping]] = ..., sent: _Optional[_Union[ChunkSent, _Mapping]] = ...) -> None: ...

class ChunkReceived(_message.Message):
    __slots__ = ("buffer_id", "chunk")
    BUFFER_ID_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    buffer_id: int
    chunk: _worker_pb2.KvChunk
    def __init__(self, buffer_id: _Optional[int] = ..., chunk: _Optional[_Union[_worker_pb2.KvChunk, _Mapping]] = ...) -> None: ...

class ChunkSent(_message.Message):
    __slots__ = ("send_id", "failure")
    SEND_ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    send_id: int
    failure: str
    def __init__(self, send_id: _Optional[int] = ..., failure: _Optional[str] = ...) -> None: ...
