"""One attempt at a request: the workers that have it, and how far it has come.

A request has one live attempt at a time. A retry withdraws it and makes another with a new id, so a late
message about the old one matches nothing.
"""

import math
import secrets
from copy import copy
from dataclasses import asdict, dataclass
from enum import Enum, auto

from protos.worker_pb2 import Logprobs, SamplingSpec, Submit
from router.dispatch.fleet import LoadEstimate, Worker
from router.dispatch.request import RoutedRequest


class AttemptState(Enum):
    RESERVING = auto()  # The decode worker has been asked for pages.
    RESERVED = auto()  # The pages are reserved, and no worker has been chosen to compute the prompt.
    LOCAL_PREFILL = auto()  # The worker that will generate the answer is computing the prompt.
    REMOTE_PREFILL = auto()  # A prefill worker is computing the prompt and sending its KV.
    AWAITING_KV = auto()  # The prefill worker's token is here, and its KV is still on the way.
    AWAITING_TOKEN = auto()  # The decode worker has the KV, and the prefill worker's token is on the way.
    DECODING = auto()  # Only the decode worker matters from here on.
    PREFILL_ONLY = auto()  # The answer is one token or a vector, so a prefill worker does the whole request.
    WITHDRAWN = auto()  # The request has ended, or needs another attempt.


class AttemptEvent(Enum):
    PAGES_RESERVED = auto()
    PLACED_LOCALLY = auto()
    PLACED_REMOTELY = auto()
    PREFILL_TOKEN = auto()
    PREFILL_RETURNED = auto()
    KV_RECEIVED = auto()
    DECODE_TOKEN = auto()
    WITHDRAW = auto()


# The two workers report on separate streams, so the prefill worker's token and "KV received" come in either
# order. Decoding needs both, because only the prefill worker knows the first token's logprobs and the cache
# hit. A token from the decode worker also proves that it has the KV.
_TRANSITIONS = {
    (AttemptState.RESERVING, AttemptEvent.PAGES_RESERVED): AttemptState.RESERVED,
    (AttemptState.RESERVED, AttemptEvent.PLACED_LOCALLY): AttemptState.LOCAL_PREFILL,
    (AttemptState.RESERVED, AttemptEvent.PLACED_REMOTELY): AttemptState.REMOTE_PREFILL,
    (AttemptState.LOCAL_PREFILL, AttemptEvent.DECODE_TOKEN): AttemptState.DECODING,
    (AttemptState.REMOTE_PREFILL, AttemptEvent.PREFILL_RETURNED): AttemptState.RESERVED,
    (AttemptState.REMOTE_PREFILL, AttemptEvent.PREFILL_TOKEN): AttemptState.AWAITING_KV,
    (AttemptState.REMOTE_PREFILL, AttemptEvent.KV_RECEIVED): AttemptState.AWAITING_TOKEN,
    (AttemptState.REMOTE_PREFILL, AttemptEvent.DECODE_TOKEN): AttemptState.AWAITING_TOKEN,
    (AttemptState.AWAITING_KV, AttemptEvent.KV_RECEIVED): AttemptState.DECODING,
    (AttemptState.AWAITING_KV, AttemptEvent.DECODE_TOKEN): AttemptState.DECODING,
    (AttemptState.AWAITING_TOKEN, AttemptEvent.PREFILL_TOKEN): AttemptState.DECODING,
} | {(state, AttemptEvent.WITHDRAW): AttemptState.WITHDRAWN for state in AttemptState}


@dataclass(slots=True)
class Queued:
    """Where an attempt waits to start."""

    worker: Worker
    serial: int  # of the commands that carried its submit
    cached_pages: int  # of its prompt, that the worker was believed to have before
    recalled: bool = False


class Attempt:
    """`decode_worker` is the decode or colocated worker that generates the answer. It is None if a prefill
    worker does the whole request."""

    def __init__(
        self, request: RoutedRequest, decode_worker: Worker | None, local_prefill_up_to: int
    ) -> None:
        self.id = secrets.randbits(64)
        self.request = request
        self.decode_worker = decode_worker
        self.prefill_worker: Worker | None = None  # Set from its submit until decoding begins.
        self.submitted_length = request.length
        # The decode worker starts on the prompt unasked if its cache lacks no more tokens than this.
        self.local_prefill_up_to = local_prefill_up_to
        self.held_tokens = 0  # The leading tokens that the decode worker had cached when it reserved.
        self.early_tokens: list[tuple[int, int]] = []  # The decode worker's (position, id) before DECODING.
        self.logprobs: dict[int, Logprobs] = {}  # By position, until their tokens are delivered.
        self.queued: Queued | None = None  # Set from a submit until that worker admits the attempt.
        self.hand_off_deadline = math.inf
        self.record = request.history[-1]
        self.record.prompt_worker = ""
        self.record.decode_worker = decode_worker.member.id if decode_worker else ""
        if decode_worker is None:
            self.state = AttemptState.PREFILL_ONLY
        elif decode_worker.role == "colocated":
            self.state = AttemptState.LOCAL_PREFILL
        else:
            self.state = AttemptState.RESERVING

    def transition(self, event: AttemptEvent) -> bool:
        """The only place where the state changes. Returns False for an event that is repeated or late."""
        before = self.state
        self.state = _TRANSITIONS.get((before, event), before)
        return self.state is not before

    @property
    def missing_tokens(self) -> int:
        """The tokens whose KV the decode worker lacked when it reserved."""
        return self.submitted_length - self.held_tokens

    @property
    def prompt_worker(self) -> Worker | None:
        """The worker that computes the prompt."""
        return self.prefill_worker or self.decode_worker

    def submit_to_decode(self) -> None:
        """Even a prompt that will be computed locally queues for a reservation, so it overtakes no other."""
        worker, submit = self.decode_worker, self._submit()
        assert worker
        if worker.role == "decode":
            submit.awaits_kv, submit.local_prefill_up_to = True, self.local_prefill_up_to
        estimate = self.request.load_on(worker)
        is_local = estimate.prompt_tokens <= self.local_prefill_up_to
        self._send(worker, submit, estimate if is_local else estimate._replace(prompt_tokens=0))

    def submit_to_prefill(self, worker: Worker) -> None:
        submit = self._submit()
        if self.decode_worker:
            self.transition(AttemptEvent.PLACED_REMOTELY)
            submit.destination.worker_id = self.decode_worker.member.id
            submit.destination.address = self.decode_worker.member.address
            submit.destination.held_tokens = self.held_tokens
        self.prefill_worker, self.record.prompt_worker = worker, worker.member.id
        self._send(worker, submit, self.request.load_on(worker))

    def recall(self) -> None:
        """Asks the worker to return the attempt. It does not if it has started it meanwhile."""
        assert self.queued
        self.queued.recalled = True
        self.queued.worker.transport.commands().recalls.append(self.id)

    def take_back_prompt(self) -> bool:
        """Forgets a prefill worker that has returned the prompt. The reservation stays."""
        if not (self.prefill_worker and self.transition(AttemptEvent.PREFILL_RETURNED)):
            return False
        # No cancel is sent, because it could reach the worker together with a new submit of this attempt.
        del self.prefill_worker.attempt_ids[self.id]
        self.prefill_worker = self.queued = None
        return True

    def prefill_locally(self) -> None:
        assert self.decode_worker
        self.transition(AttemptEvent.PLACED_LOCALLY)
        if self.missing_tokens > self.local_prefill_up_to:  # Otherwise the worker has already started.
            estimate = LoadEstimate(self.missing_tokens, background=self.request.spec.background)
            self.decode_worker.command(estimate).local_prefills.append(self.id)
        self.record_cache_hit(self.decode_worker, self.held_tokens)

    def record_first_token(self) -> None:
        for worker in (self.prefill_worker, self.decode_worker):
            if worker:
                worker.computed(self.request.page_keys)

    def finish_prefill(self, now: float) -> None:
        """Releases the prefill worker, whose loss would no longer matter."""
        self.record.decoding_at = now
        self.hand_off_deadline = math.inf
        if self.prefill_worker:
            self.prefill_worker.withdraw(self.id)
            self.prefill_worker = None
            if self.submitted_length == len(self.request.spec.prompt_ids):
                self.request.handed_off_at = now

    def withdraw(self) -> None:
        """Cancels the attempt on its workers. Idempotent."""
        self.transition(AttemptEvent.WITHDRAW)
        self.queued = None
        for worker in (self.prefill_worker, self.decode_worker):
            if worker:
                worker.withdraw(self.id)

    def record_cache_hit(self, worker: Worker, tokens: int) -> None:
        """A request's usage shows the hit of its first attempt, on the worker that computes the prompt."""
        request = self.request
        if self.state is AttemptState.RESERVING:
            self.held_tokens = tokens
        elif worker is self.prompt_worker and request.attempts == 1:
            request.cached_tokens = min(tokens, len(request.spec.prompt_ids) - 1)

    def record_logprobs(self, logprobs: Logprobs) -> None:
        """Keeps a copy, because the original would keep its whole report in memory."""
        request = self.request
        if logprobs.position >= request.length:
            self.logprobs[logprobs.position] = copy(logprobs)
        elif logprobs.position == len(request.prompt_logprobs) + 1 < len(request.spec.prompt_ids):
            request.prompt_logprobs.append(copy(logprobs))

    def _send(self, worker: Worker, submit: Submit, estimate: LoadEstimate) -> None:
        cached_pages = worker.cached_prefix_pages(self.request.page_keys)
        worker.submit(submit, self.request.page_keys, estimate)
        self.queued = Queued(worker, worker.sent_serial, cached_pages)

    def _submit(self) -> Submit:
        """Tokens that earlier attempts delivered are submitted as part of the prompt."""
        request, spec, sampling = self.request, self.request.spec, self.request.spec.sampling
        return Submit(
            attempt_id=self.id,
            token_ids=spec.prompt_ids + request.tokens,
            max_tokens=request.tokens_left,
            stop_ids=spec.stop_ids,
            sampling=SamplingSpec(
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                min_p=sampling.min_p,
                seed=sampling.seed,
            ),
            logits_processing=asdict(spec.logits_processing) if spec.logits_processing else None,
            answer_start=len(spec.prompt_ids),
            top_logprobs=spec.top_logprobs,
            prompt_top_logprobs=None if request.tokens else spec.prompt_top_logprobs,
            cache_salt=request.cache_salt,
            background=spec.background,
            second_text_start=spec.second_text_start,
        )
