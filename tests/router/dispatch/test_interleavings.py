"""Random runs of the real dispatcher, engines, schedulers and page pools on the fake model."""

import pytest

from cluster.config.settings import Settings
from cluster.requests import LogitsProcessing, TokenRequest
from router.dispatch.dispatcher import MAX_ATTEMPTS
from tests.router.dispatch.simulation import Simulation, read
from tests.support.fake_model import VOCAB, answer, logprob

SEEDS, QUICK_SEEDS, SEEDS_A_TEST = 2000, 250, 125
FIRST_SEEDS = [
    pytest.param(seed, marks=[pytest.mark.long] if seed >= QUICK_SEEDS else [])
    for seed in range(0, SEEDS, SEEDS_A_TEST)
]
SIZES = {"page_count": 14, "max_batch_size": 3, "max_step_tokens": 12}
CLUSTERS = [
    (["prefill", "decode"], Settings(disaggregate="always")),
    (["prefill", "decode"], Settings()),
    (["prefill", "prefill", "decode", "decode"], Settings(disaggregate="always")),
    (["prefill", "prefill", "decode", "decode"], Settings()),
    (["colocated", "colocated"], Settings(colocated=2)),
]


def random_spec(chance, stems):
    prompt = chance.choice(stems)[: chance.randint(0, 24)]
    prompt += [chance.randrange(VOCAB) for _ in range(chance.randint(not prompt, 10))]
    return TokenRequest(
        prompt,
        chance.choice([1, 2, 7, 18]),
        frozenset({0, 1, 2}),
        logits_processing=LogitsProcessing() if chance.random() < 0.15 else None,
        top_logprobs=0 if chance.random() < 0.25 else None,
        prompt_top_logprobs=0 if chance.random() < 0.15 else None,
        background=chance.random() < 0.25,
    )


def disturb(simulation):
    """Opens and closes requests among delayed and repeated messages, deaths and failed transfers."""
    chance, requests, closed, faults, stalled = simulation.random, [], set(), 0, None
    stems = [[chance.randrange(VOCAB) for _ in range(24)] for _ in range(2)]
    for _ in range(200):
        simulation.move(copies=1 + (chance.random() < 0.1), stalled=stalled)
        if (event := chance.random()) < 0.025:
            requests.append(simulation.dispatcher.open(random_spec(chance, stems)))
        elif event < 0.03 and requests:
            requests.append(simulation.dispatcher.open(requests[-1].spec, leader=requests[-1]))
        elif event < 0.038 and requests:
            closed.add(request := chance.choice(requests))
            request.close()
        elif event < 0.06:
            stalled = chance.choice([None, *simulation.workers])
        elif event < 0.07 and faults < MAX_ATTEMPTS - 1:
            faults += 1
            name = chance.choice(list(simulation.workers))
            if simulation.workers[name].outbox and chance.random() < 0.5:
                simulation.carry(simulation.workers[name], fail=True)
            else:
                simulation.kill(name)
                simulation.add_worker(name.partition("-")[0])
    return requests, closed


async def check(request, was_closed):
    spec, got = request.spec, await read(request)
    expected = answer(spec.prompt_ids, spec.max_tokens, spec.stop_ids)
    assert got == (expected[: len(got)] if was_closed else expected)
    tokens, start = spec.prompt_ids + got, len(spec.prompt_ids)
    for logprobs, asked, positions in [
        (request.logprobs, spec.top_logprobs is not None, range(start, len(tokens))),
        (request.prompt_logprobs, spec.prompt_top_logprobs is not None and got, range(1, start)),
    ]:
        if asked:
            assert [s.logprob for s in logprobs] == [logprob(tokens[:at], tokens[at]) for at in positions]
    assert min(value for _, value in request.timings().ListFields() or [(None, 0)]) >= 0
    assert request.cached_tokens < start


@pytest.mark.parametrize("first_seed", FIRST_SEEDS)
async def test_every_request_ends_once_with_the_right_tokens_and_no_page_is_held(first_seed):
    for seed in range(first_seed, first_seed + SEEDS_A_TEST):
        roles, settings = CLUSTERS[seed % len(CLUSTERS)]
        # Half of the runs expect short answers, which ends in returned reservations and preemptions.
        guess = {"assumed_answer_tokens": 1 if seed % 2 else 256}
        simulation = Simulation(roles, seed, settings, **SIZES | guess)
        try:
            requests, closed = disturb(simulation)
            simulation.settle(requests)
            for request in requests:
                assert request.ended
                await check(request, request in closed)
                request.close()
            ends = [simulation.count("baton_requests_total", outcome=how) for how in ("finished", "closed")]
            assert sum(ends) == len(requests)
            simulation.assert_clean()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
