"""Which worker gets a request, and whether its prompt is worth a hand-off. Every cost is in tokens."""

import math

from router.dispatch.fleet import Worker
from router.dispatch.request import Request

# An answer is charged as max_tokens up to this, since a generous limit says little about its length.
ANSWER_CHARGE = 256
# A decode worker reads a prompt between its streams' tokens, and slows them while it does.
ASSIST_SLOWDOWN = 2
# Sending a token's KV to another node counts as this share of computing it.
REMOTE_SHARE = 0.125


def uncached(worker: Worker, request: Request) -> int:
    return request.length - worker.pages_held(request.keys) * request.page_size


def choose(pool: list[Worker], request: Request) -> Worker | None:
    """The worker with the least to do before the request is through, its own uncached tokens included.

    So a cached prefix draws requests only until its worker is behind by more than the prefix would save.
    Ties go round, because the chosen worker moves to the back.
    """
    lane, decoder = request.ask.background, request.decoder
    chosen, least = None, math.inf
    for worker in [worker for worker in pool if worker not in request.shunned] or pool:
        if (cost := worker.backlog[lane]) < least:
            cost += uncached(worker, request)
            if cost < least and decoder and worker.member.node != decoder.member.node:
                cost += math.ceil(REMOTE_SHARE * (request.length - request.held_tokens))
            if cost < least:
                chosen, least = worker, cost
    if chosen:
        pool.append(pool.pop(pool.index(chosen)))
    return chosen


def should_assist(decoder: Worker, suffix: int, prefiller: Worker | None, request: Request) -> bool:
    """Whether a decode worker that lacks `suffix` tokens of the prompt should compute them itself."""
    if prefiller is None or suffix <= decoder.member.profile.assist_tokens:
        return True
    lane = request.ask.background
    # One step's worth is work in hand, not a queue.
    behind = max(0, prefiller.prompt_backlog[lane] - prefiller.member.profile.max_step_tokens)
    return behind + uncached(prefiller, request) > ASSIST_SLOWDOWN * (decoder.prompt_backlog[lane] + suffix)
