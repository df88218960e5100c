"""The command line's clients for a running cluster. Every failure is a one-line `BatonError`."""

import ipaddress
import json
import re
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Self
from urllib.parse import urlsplit

import grpc

from cluster import rpc
from cluster.config.settings import is_valid_api_key
from cluster.errors import BatonError, InvalidRequest
from protos.admin_pb2 import DrainRequest, RolloutRequest, ScaleRequest, StatusRequest
from protos.admin_pb2_grpc import AdminStub
from protos.inference_pb2 import GenerateRequest, GenerateResponse
from protos.inference_pb2_grpc import InferenceStub
from router.api.proto_json import as_json

ADMIN_TIMEOUT_S = 10
_DEFAULT_PORTS = {"grpc": 9000, "grpcs": 9000, "http": 80, "https": 443}


class Endpoint:
    def __init__(self, url: str, api_key: str | None, schemes: tuple[str, ...]) -> None:
        """Each of `schemes` also allows its TLS form: "grpc" allows "grpcs"."""
        wrong_form = BatonError(
            f"--url must be {' or '.join(f'{s}://HOST:PORT' for s in schemes)}, not {url!r}"
        )
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            raise wrong_form from None
        known = parts.scheme in _DEFAULT_PORTS and parts.scheme.removesuffix("s") in schemes
        if not known or not parts.hostname or parts.path.strip("/") not in ("", "v1"):
            raise wrong_form
        if api_key and not is_valid_api_key(api_key):
            raise BatonError("the API key must be printable ASCII characters, with no spaces")
        self.scheme = parts.scheme
        self.target = rpc.address(parts.hostname, _DEFAULT_PORTS[parts.scheme] if port is None else port)
        self.url = f"{self.scheme}://{self.target}"
        self.headers = [("authorization", f"Bearer {api_key}")] if api_key else []
        self.is_local = _is_local(parts.hostname)

    def unreachable(self, reason: object) -> BatonError:
        if re.search("ssl|certificate|hostname verification|peer name", str(reason), re.IGNORECASE):
            variable = "SSL_CERT_FILE" if self.scheme == "https" else "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
            return BatonError(f"TLS with {self.url} failed ({reason}); a private CA goes in {variable}")
        return BatonError(f"no server answers at {self.url}: start one with `baton serve`, or give --url")


class GrpcClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        options = [("grpc.enable_http_proxy", int(not endpoint.is_local))]
        if endpoint.scheme == "grpcs":
            self._channel = grpc.secure_channel(endpoint.target, grpc.ssl_channel_credentials(), options)
        else:
            self._channel = grpc.insecure_channel(endpoint.target, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def generate(self, request: GenerateRequest) -> Generator[GenerateResponse, None, None]:
        """Closing the generator cancels the call."""
        call = InferenceStub(self._channel).Generate(request, metadata=self._endpoint.headers)
        try:
            with self._plain_errors():
                yield from call
        finally:
            call.cancel()

    def status(self) -> dict:
        with self._plain_errors():
            status = AdminStub(self._channel).Status
            return as_json(status(StatusRequest(), timeout=ADMIN_TIMEOUT_S, metadata=self._endpoint.headers))

    def drain(self, worker_id: str) -> None:
        with self._plain_errors():
            drain = AdminStub(self._channel).Drain
            drain(DrainRequest(worker_id=worker_id), timeout=ADMIN_TIMEOUT_S, metadata=self._endpoint.headers)

    def scale(self, role: str, size: str) -> dict:
        with self._plain_errors():
            scale, request = AdminStub(self._channel).Scale, ScaleRequest(role=role, size=size)
            return as_json(scale(request, timeout=ADMIN_TIMEOUT_S, metadata=self._endpoint.headers))

    def rollout(self, model: str, revision: str, speculate: str) -> dict:
        with self._plain_errors():
            begin = AdminStub(self._channel).Rollout
            request = RolloutRequest(model=model, revision=revision, speculate=speculate)
            return as_json(begin(request, timeout=ADMIN_TIMEOUT_S, metadata=self._endpoint.headers))

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, details = error.code(), " ".join((error.details() or "").split())
            if code == grpc.StatusCode.INVALID_ARGUMENT:
                raise InvalidRequest(details) from None
            if code == grpc.StatusCode.UNAUTHENTICATED:
                raise _wrong_key() from None
            # gRPC uses the same code for a busy server and an absent one, so the text must tell them apart.
            if code == grpc.StatusCode.UNAVAILABLE and details.startswith("failed to connect"):
                raise self._endpoint.unreachable(details.partition("last error: ")[2]) from None
            raise BatonError(f"{details} ({code.name} from {self._endpoint.url})") from None


def fetch_status(endpoint: Endpoint) -> dict:
    if endpoint.scheme.startswith("grpc"):
        with GrpcClient(endpoint) as client:
            return client.status()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if endpoint.is_local else None))
    request = urllib.request.Request(f"{endpoint.url}/v1/cluster")
    for name, value in endpoint.headers:
        request.add_unredirected_header(name, value)
    try:
        with opener.open(request, timeout=ADMIN_TIMEOUT_S) as response:
            status = json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            raise _wrong_key() if error.code == 401 else _http_failure(error) from None
    except OSError as error:
        raise endpoint.unreachable(error) from None
    except (HTTPException, ValueError):
        status = None
    if not isinstance(status, dict) or "workers" not in status:
        raise BatonError(f"{endpoint.url} is not Baton's HTTP port")
    return status


def _http_failure(error: urllib.error.HTTPError) -> BatonError:
    try:
        message = json.load(error)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = error.reason
    return BatonError(f"{' '.join(str(message).split())} (HTTP {error.code} from {error.url})")


def _wrong_key() -> BatonError:
    return BatonError("the API key is wrong or missing: give --api-key, or set BATON_API_KEY")


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
