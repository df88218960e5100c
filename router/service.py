"""The path from a request to its answer, which every API shares.

Everything runs on the event loop, except tokenising long texts (`router.inputs.tokenizer_pool`) and
compiling grammars (`router.inputs.schemas.checker`).
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import replace

from cluster.config.settings import Settings
from cluster.errors import InvalidRequest, NotFound, Overloaded, Unavailable
from cluster.model.pooling import KINDS
from cluster.requests import TokenRequest
from protos.admin_pb2 import ClusterStatus
from protos.control_pb2 import ModelGeneration
from router.backend import Backend
from router.inputs import prompts, validation
from router.inputs.api_keys import ApiKeys
from router.inputs.conversation import Conversation
from router.inputs.prompts import EncodedPrompt
from router.inputs.request import GenerationRequest, PoolingRequest
from router.inputs.sampling import logits_processing_for, sampling_for_each_choice
from router.inputs.schemas.enforcer import GrammarEnforcer
from router.inputs.schemas.grammar import Constraints, constraints_of, write_grammar
from router.inputs.token_count import check_token_count
from router.inputs.tokenizer_pool import TokenizerPool
from router.inputs.validation import LengthLimit
from router.models import ServedModel, ServedModels, load_model
from router.outputs.choice import Choice
from router.outputs.detokenizer import echo_of_ids
from router.outputs.generation import Generation
from router.outputs.vectors import VectorCollector, Vectors

_ENDPOINTS = {
    "generate": "/v1/chat/completions or /v1/completions (Generate over gRPC)",
    "embed": "/v1/embeddings (Embed over gRPC)",
    "rerank": "/v1/rerank (Rerank over gRPC)",
}


class Service:
    def __init__(
        self,
        backend: Backend,
        models: ServedModels,
        *,
        api_key: str | None,
        named_keys: Mapping[str, str] | None = None,
        max_queue: int = Settings.max_queue,
        routers: int = 1,
    ) -> None:
        self.backend = backend
        self.api_keys = ApiKeys(api_key, named_keys)  # Each protocol checks its callers against these.
        self._models = models
        self._max_queue = max_queue
        self._tokenizer_pool = TokenizerPool()
        self._grammars = GrammarEnforcer()
        self._vectors = VectorCollector(backend, max_queue, routers)

    @property
    def model_name(self) -> str:
        return self._models.current.name

    def check_model(self, name: str) -> None:
        if not self._models.answers_to(name):
            raise NotFound(f"no model {validation.quoted(name)} is served here, only {self.model_name!r}")

    def length_limit(self) -> LengthLimit:
        model, kv_tokens = self._models.current, self.backend.kv_token_limit()
        if model.pooling and kv_tokens:
            kv_tokens -= 1  # The vector counts as a token there.
        return LengthLimit.tighter_of(model.max_model_len, kv_tokens)

    async def status(self) -> ClusterStatus:
        status = await self.backend.status()
        status.model = self.model_name
        status.max_model_len = self.length_limit().tokens
        return status

    async def tokenize(
        self, model: str, prompt: str | Conversation, add_special_tokens: bool | None
    ) -> list[int]:
        """The context limit does not apply, because clients call this to learn that a prompt is too long."""
        self.check_model(model or self.model_name)
        if isinstance(prompt, Conversation):
            validation.check_chat(prompt)
        special = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
        tokenizer = self._models.current.tokenizer

        def encode() -> list[int]:
            text = prompt if isinstance(prompt, str) else tokenizer.render(prompt).text
            check_token_count(tokenizer, validation.prompt_field(prompt), text)
            encoding = tokenizer.encode(text, add_special_tokens=special)
            validation.check_tokens_in_all(validation.prompt_field(prompt), len(encoding))
            return encoding.ids

        return await self._tokenizer_pool.run(prompts.cost_in_chars(prompt), encode)

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        self.check_model(model or self.model_name)
        validation.check_tokens_in_all("tokens", len(token_ids))
        served = self._models.current

        def decode() -> str:
            validation.check_ids("tokens", ids := list(token_ids), served.vocab_size)
            return served.tokenizer.decode(ids)

        return await self._tokenizer_pool.run(len(token_ids), decode)

    async def start(self, request: GenerationRequest) -> Generation:
        """Validates a request and hands it to the cluster."""
        async with self._admit(request, "generate") as model:
            return await self._start(model, request)

    async def pool(self, request: PoolingRequest) -> Vectors:
        """Returns each input's embedding, or each document's score."""
        async with self._admit(request, request.task) as model:
            encoder, limit = model.pooling, self.length_limit()
            assert encoder
            validation.check_pooling_request(request, encoder.vector_size)
            encoded = await self._tokenizer_pool.run(
                prompts.pooling_cost_in_chars(request), lambda: encoder.encode_all(request, limit)
            )
            time_left = _time_left(request)
            asks = [
                TokenRequest(
                    ids,
                    max_tokens=1,
                    second_text_start=second_text_start,
                    cache_salt=request.cache_salt,
                    background=request.background,
                    priority=request.priority,
                    deadline_s=time_left,
                    generation=model.generation,
                )
                for ids, second_text_start in encoded
            ]
            vectors = await self._vectors.collect(asks, encoder.vector_size, model.name)
        if request.dimensions:
            return vectors.shortened(request.dimensions, normalize=encoder.spec.normalize)
        return vectors

    def _admit(
        self, request: GenerationRequest | PoolingRequest, task: str
    ) -> AbstractAsyncContextManager[ServedModel]:
        self.check_model(request.model or self.model_name)
        if (own := self._models.current.task) != task:
            raise InvalidRequest(
                f"{self.model_name} is {KINDS[own]}, so it cannot {task}: use {_ENDPOINTS[own]}, "
                f"or serve {KINDS[task]}",
                "model",
            )
        self.backend.check_room(request.background)
        return self._models.hold(request.deadline and request.deadline - time.monotonic())

    async def _start(self, model: ServedModel, request: GenerationRequest) -> Generation:
        validation.check_request(request, model.vocab_size)
        validation.check_fits_queue(request, self._max_queue)
        _time_left(request)  # Do not tokenise a request whose deadline has passed.
        limit = self.length_limit()
        cost = prompts.request_cost_in_chars(request)
        encoded, constraints = await self._tokenizer_pool.run(
            cost, lambda: self._prepare(model, request, limit)
        )
        lengths = [validation.answer_length(request, len(prompt.ids), limit) for prompt in encoded]
        grammar = await self._grammar(model, request, constraints, cost) if constraints else ""
        try:
            return self._open(model, request, encoded, lengths, grammar)
        except Overloaded as error:
            if (places := len(encoded) * request.n) == 1:
                raise
            raise Overloaded(f"this request needs {places} places, one for each choice: {error}") from None

    def _prepare(
        self, model: ServedModel, request: GenerationRequest, limit: LengthLimit
    ) -> tuple[list[EncodedPrompt], Constraints | None]:
        encoded = prompts.encode_all(model.tokenizer, request, model.vocab_size, limit)
        if request.echo:
            spellings = model.tokenizer.spellings
            encoded = [replace(p, echo=p.echo or echo_of_ids(spellings, p.ids)) for p in encoded]
        return encoded, constraints_of(request, encoded[0].start)

    async def _grammar(
        self, model: ServedModel, request: GenerationRequest, constraints: Constraints, cost: int
    ) -> str:
        chat_format, added_tokens = model.tokenizer.chat_format, model.tokenizer.added_tokens

        async def write(relaxed: Constraints) -> str:
            return await self._tokenizer_pool.run(
                cost, lambda: write_grammar(relaxed, chat_format, added_tokens)
            )

        return await self._grammars.grammar(request, constraints, write)

    def _open(
        self,
        model: ServedModel,
        request: GenerationRequest,
        encoded: list[EncodedPrompt],
        lengths: list[int],
        grammar: str,
    ) -> Generation:
        """Opens every choice's stream, or none."""
        stop_ids = model.reading.stop_ids(request)
        wanted = (request.logprobs if request.echo else None, request.prompt_logprobs)
        prompt_logprobs = max((count for count in wanted if count is not None), default=None)
        logits_processing = logits_processing_for(request, model.defaults, grammar)
        time_left = _time_left(request)
        choices: list[Choice] = []
        with ExitStack() as undo:
            for prompt, length in zip(encoded, lengths, strict=True):
                leader: Choice | None = None
                for sampling in sampling_for_each_choice(request, model.defaults, model.vocab_size):
                    ask = TokenRequest(
                        prompt.ids,
                        max(length, 1),  # A worker always samples a token, even if only the echo is wanted.
                        stop_ids,
                        sampling,
                        logits_processing,
                        top_logprobs=request.logprobs,
                        prompt_top_logprobs=None if leader else prompt_logprobs,
                        cache_salt=request.cache_salt,
                        background=request.background,
                        priority=request.priority,
                        deadline_s=time_left,
                        generation=model.generation,
                    )
                    stream = self.backend.open(ask, leader.stream) if leader else self.backend.open(ask)
                    undo.callback(stream.close)
                    choice = Choice(
                        len(choices),
                        stream,
                        prompt,
                        model.reading.answer(request, prompt, length, stop_ids) if length else None,
                        leader=leader,
                        logprobs=request.logprobs,
                        prompt_logprobs=request.prompt_logprobs,
                    )
                    choices.append(choice)
                    leader = leader or choice
            undo.pop_all()
        return Generation(choices, model.name, model.tokenizer.full_spellings)


def build_service(backend: Backend, settings: Settings, models: ServedModels | None = None) -> Service:
    """Without `models`, it serves the model of `settings` for good, and blocks while that loads."""
    models = models or ServedModels(settings, load_model(settings, ModelGeneration()))
    return Service(
        backend,
        models,
        api_key=settings.api_key,
        named_keys=settings.named_keys,
        max_queue=settings.max_queue,
        routers=settings.routers,
    )


def _time_left(request: GenerationRequest | PoolingRequest) -> float | None:
    if request.deadline is None:
        return None
    if (left := request.deadline - time.monotonic()) <= 0:
        raise Unavailable("the request's deadline passed before it could start")
    return left
