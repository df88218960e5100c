"""Which worker gets a request, and whether its prompt is worth a hand-off. Every cost is in tokens."""

import math

from cluster.config.settings import Role, Settings
from router.dispatch.fleet import Fleet, LoadEstimate, Worker
from router.dispatch.request import Request

# A decode worker reads a prompt between its streams' tokens, and slows them while it does.
ASSIST_SLOWDOWN = 2
# That is a guess, far out where a small step takes as long as a full one. This bounds what it can cost.
MOST_ASSIST_STEPS = 32
# Sending a token's KV to another node counts as this share of computing it.
REMOTE_SHARE = 0.125
# After this many failed attempts the links may be to blame, so a request does without them if it may.
HAND_OFF_TRIES = 2


class Placer:
    """Its two steps submit a request, or return False if a worker that they need is missing."""

    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self.caches = settings.prefix_cache and settings.batching == "continuous"
        self._ready = fleet.ready
        self._assists = settings.disaggregate == "auto"
        self._needed = [role for role in settings.bounds if role != "prefill" or not self._assists]

    def missing(self) -> list[Role]:
        """The pools that requests need, and that have no ready worker."""
        return [role for role in self._needed if not self._ready[role]]

    def begin_attempt(self, request: Request) -> bool:
        """Chooses the worker that generates the answer."""
        if self.missing():
            return False
        pool = self._ready["colocated"] or self._ready["decode"]
        request.new_attempt(pool[0].member.profile.compatibility.page_size if self.caches else 0)
        home, request.home = request.home if request.home in pool else None, None
        worker = home or _choose(pool, request)
        suffix = request.uncached(worker)
        if worker.member.role == "colocated":
            _send_to_decode(request, worker, suffix)
        elif request.tokens_left > 1 and not home:
            request.local_prefill_up_to = worker.member.profile.local_prefill_tokens if self._assists else 0
            _send_to_decode(request, worker, suffix if suffix <= request.local_prefill_up_to else 0)
        elif not home and (prefiller := self._prefiller(request, worker, suffix)):
            _send_to_prefill(request, prefiller)  # One token needs no decode worker.
        else:
            request.local_prefill_up_to = suffix
            _send_to_decode(request, worker, suffix)
        return True

    def place_prompt(self, request: Request) -> bool:
        """Chooses who computes what the decode worker lacks, once it has reserved and said how much."""
        decoder, suffix = request.decoder, request.length - request.held_tokens
        assert decoder
        if suffix > request.local_prefill_up_to:
            if prefiller := self._prefiller(request, decoder, suffix):
                _send_to_prefill(request, prefiller)
                return True
            if not self._assists:
                return False
            decoder.transport.commands().local_prefills.append(request.attempt_id)
        request.charge_decoder(suffix)
        request.take_cache_hit(decoder, request.held_tokens)
        return True

    def _prefiller(self, request: Request, decoder: Worker, suffix: int) -> Worker | None:
        """None if there is none, or if `decoder`, which lacks `suffix` tokens, had better compute them."""
        short, unlucky = (
            suffix <= decoder.member.profile.local_prefill_tokens,
            request.failures >= HAND_OFF_TRIES,
        )
        if not self._ready["prefill"] or (self._assists and (short or unlucky)):
            return None
        prefiller, lane = _choose(self._ready["prefill"], request), request.ask.background
        # One step's worth is work in hand, not a queue.
        behind = max(0, prefiller.prompt_backlog[lane] - prefiller.member.profile.max_step_tokens)
        own_queue = decoder.prompt_backlog[lane]
        has_room = own_queue <= MOST_ASSIST_STEPS * decoder.member.profile.local_prefill_tokens
        quicker = behind + request.uncached(prefiller) > ASSIST_SLOWDOWN * (own_queue + suffix)
        return None if self._assists and has_room and quicker else prefiller


def _choose(pool: list[Worker], request: Request) -> Worker:
    """The worker with the least to do before the request is through, its own uncached tokens included.

    So a cached prefix draws requests only until its worker is behind by more than the prefix would save.
    Ties go round, because the chosen worker moves to the back.
    """
    lane, decoder = request.ask.background, request.decoder
    chosen, least = pool[0], math.inf
    for worker in [worker for worker in pool if worker not in request.excluded] or pool:
        if (cost := worker.backlog[lane]) < least:
            cost += request.uncached(worker)
            if cost < least and decoder and worker.member.node != decoder.member.node:
                cost += math.ceil(REMOTE_SHARE * (request.length - request.held_tokens))
            if cost < least:
                chosen, least = worker, cost
    pool.append(pool.pop(pool.index(chosen)))
    return chosen


def _send_to_decode(request: Request, worker: Worker, prompt_tokens: int) -> None:
    """Even a prompt that a decode worker will compute queues for a reservation, so none overtakes another."""
    submit = request.submission()
    if worker.member.role == "decode":
        submit.awaits_kv, submit.local_prefill_up_to = True, request.local_prefill_up_to
    request.decoder = worker
    request.charge_decoder(prompt_tokens)
    worker.remember(request.keys)
    worker.transport.commands().submits.append(submit)


def _send_to_prefill(request: Request, worker: Worker) -> None:
    submit = request.submission()
    if request.decoder:
        submit.destination.worker_id = request.decoder.member.id
        submit.destination.rank_addresses.extend(request.decoder.member.rank_addresses)
        submit.destination.held_tokens = request.held_tokens
        request.charge_decoder(0)
    request.prefiller = worker
    worker.charge(request.attempt_id, LoadEstimate(request.uncached(worker), 0, request.ask.background))
    worker.remember(request.keys)
    worker.transport.commands().submits.append(submit)
