"""gRPC settings that every internal connection shares."""

PROTOCOL_VERSION = 1
# A router renews what it has submitted several times within a lease.
LEASE_S = 30.0

_SHARED = [
    ("grpc.max_receive_message_length", 64 << 20),
    # gRPC answers pings without the interpreter, so only a frozen or unreachable peer misses them.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [*_SHARED, ("grpc.so_reuseport", 0), ("grpc.http2.min_ping_interval_without_data_ms", 1_000)]
CHANNEL_OPTIONS = [*_SHARED, ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")
