"""Streaming from any OpenAI-compatible server."""

from collections.abc import AsyncGenerator, Mapping
from io import BytesIO

import aiohttp
import orjson
from google.protobuf import json_format

from loadgen.clients.base import Client
from loadgen.errors import LoadError
from loadgen.records import STAGES, Record, Request
from protos.admin_pb2 import ClusterStatus

MAX_EVENT_BYTES = 1 << 24
ERROR_BODY_BYTES = 4096
MALFORMED = (ValueError, TypeError, AttributeError, LookupError)  # JSON that is not what the API promises


class OpenAIClient(Client):
    _has_status = True

    async def open(self) -> None:
        self.url = self.url.removesuffix("/v1")
        self._metrics_url = self._metrics_url or f"{self.url}/metrics"
        try:
            code, body = await self._get(f"{self.url}/v1/models")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LoadError(f"cannot reach {self.url}: {str(error) or 'it does not answer'}") from None
        if code in (401, 403):
            raise LoadError(f"{self.url} refused the API key (HTTP {code}): set --api-key or BATON_API_KEY")
        try:
            contexts = {str(each["id"]): each.get("max_model_len") for each in orjson.loads(body)["data"]}
        except MALFORMED:
            contexts = {}
        self.models = list(contexts)
        self.model = self.model or next(iter(contexts), "")
        if not self.model:
            raise LoadError(f"{self.url}/v1/models lists no model (HTTP {code}): name one with --model")
        if isinstance(context := contexts.get(self.model), int):
            self.context = context

    async def close(self) -> None:
        """There is nothing to close, because `connect` owns the session."""

    async def status(self) -> ClusterStatus | None:
        if not self._has_status:
            return None
        try:
            code, body = await self._get(f"{self.url}/v1/cluster")
            self._has_status = code != 404
            if code == 200 and "workers" in (fields := orjson.loads(body)):
                return json_format.ParseDict(fields, ClusterStatus(), ignore_unknown_fields=True)
        except (aiohttp.ClientError, TimeoutError, json_format.ParseError, *MALFORMED):
            pass
        return None

    async def health_problem(self) -> str | None:
        """Returns why the server cannot serve now, or None if it can or has no /health route."""
        try:
            code, body = await self._get(f"{self.url}/health")
        except (aiohttp.ClientError, TimeoutError) as error:
            return str(error) or "it does not answer"
        return f"{error_message(body):.200} (HTTP {code})" if code >= 500 else None

    async def post(
        self, route: str, body: bytes, headers: Mapping[str, str] | None = None
    ) -> tuple[int, Mapping[str, str], bytes]:
        """Returns the status, headers and body of a reply that is not streamed. There is no timeout."""
        headers = {"content-type": "application/json", **(headers or self._headers)}
        async with self._session.post(
            self.url + route, data=BytesIO(body), headers=headers, allow_redirects=False
        ) as reply:
            return reply.status, reply.headers, await reply.read()

    async def _stream(self, request: Request, record: Record) -> AsyncGenerator[str]:
        path = "completions" if isinstance(request.prompt, str) else "chat/completions"
        try:
            async with self._session.post(
                f"{self.url}/v1/{path}",
                data=self._body(request),
                headers={"content-type": "application/json", **self._headers_for(record)},
                allow_redirects=False,
            ) as reply:
                if reply.status != 200:
                    body = await reply.content.read(ERROR_BODY_BYTES)
                    record.fail(f"http_{reply.status}", error_message(body) or reply.reason)
                    return
                done, rest = False, b""
                async for data in reply.content.iter_any():
                    *lines, rest = (rest + data).split(b"\n")
                    if len(rest) > MAX_EVENT_BYTES:
                        raise ValueError(f"an event of over {MAX_EVENT_BYTES} bytes")
                    for line in lines:
                        if not line.startswith((b"data:", b"error:")):
                            continue
                        name, _, payload = line.partition(b":")
                        if payload.strip() == b"[DONE]":
                            done = True
                        elif name == b"error":
                            record.fail("stream_error", error_message(payload))
                        elif payload.strip() and (text := _read_event(payload, record)):
                            yield text
                    if record.error:
                        return
                if not done and not record.finish_reason:
                    record.fail("truncated", "the stream closed with neither a finish reason nor [DONE]")
        except aiohttp.ClientPayloadError:
            record.fail("truncated", "the connection closed in the middle of the answer")
        except aiohttp.ClientError as error:
            record.fail("connection", error)
        except MALFORMED as error:
            record.fail("bad_response", f"not an OpenAI stream: {error}")

    async def _pool(self, request: Request, record: Record) -> None:
        body: dict[str, object]
        if request.task == "embed":
            path, answers, body = "embeddings", "data", {"input": request.prompt}
        else:
            path, answers, body = (
                "rerank",
                "results",
                {"query": request.query, "documents": (request.prompt,)},
            )
        try:
            status, _, content = await self.post(
                f"/v1/{path}", orjson.dumps({"model": self.model, **body}), self._headers_for(record)
            )
            if status != 200:
                record.fail(f"http_{status}", error_message(content[:ERROR_BODY_BYTES]))
            elif len((reply := orjson.loads(content))[answers]) != 1:
                record.fail("bad_response", f"{answers} does not have one item")
            else:
                _read_usage(reply, record)
        except aiohttp.ClientError as error:
            record.fail("connection", error)
        except MALFORMED as error:
            record.fail("bad_response", f"not a reply of /v1/{path}: {error}")

    def _body(self, request: Request) -> bytes:
        body: dict[str, object] = {
            "model": self.model,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if isinstance(request.prompt, str):
            body["prompt"] = request.prompt
        else:
            body["messages"] = [message._asdict() for message in request.prompt]
        if request.ignore_eos:
            body["ignore_eos"] = True
        optional = {"top_p": request.top_p, "seed": request.seed, "cache_salt": request.cache_salt}
        return orjson.dumps(body | {name: value for name, value in optional.items() if value is not None})


def _read_event(payload: bytes, record: Record) -> str:
    """The event's text, which is empty for a chunk that holds only a role or usage."""
    event = orjson.loads(payload)
    if event.get("error") or event.get("object") == "error":
        record.fail("stream_error", error_message(payload))
        return ""
    _read_usage(event, record)
    if not event.get("choices"):
        return ""
    choice = event["choices"][0]
    if reason := choice.get("finish_reason"):
        record.finish_reason = str(reason)
        if reason in ("error", "abort"):
            record.fail("stream_error", f"the finish reason is {reason!r}")
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning")
    return str(reasoning or "") + str(choice.get("text") or delta.get("content") or "")


def _read_usage(reply: dict, record: Record) -> None:
    if usage := reply.get("usage"):
        record.prompt_tokens = int(usage.get("prompt_tokens") or record.prompt_tokens)
        record.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        if usage.get("completion_tokens") is not None:
            record.output_tokens, record.counted_by_server = int(usage["completion_tokens"]), True
    if (timings := reply.get("timings")) and any(f"{stage}_seconds" in timings for stage in STAGES):
        record.stages = {stage: float(timings.get(f"{stage}_seconds", 0)) for stage in STAGES}


def error_message(body: bytes) -> str:
    try:
        fields = orjson.loads(body)
        error = fields.get("error", fields)
        return str(error["message"] if isinstance(error, dict) else error)
    except MALFORMED:
        return body.decode(errors="replace")
