"""Random requests that between them use every feature, and a real scheduler that serves them on a runner."""

import random

import numpy as np

from protos.worker_pb2 import LogitsProcessingSpec, Submit
from workers.sampling.draw import Draw
from workers.sampling.processors import LogitsProcessor
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence


class ShiftingGrammar:
    """Stands in for llguidance, which a GPU image lacks. It allows a third of the tokens, by the last one."""

    def __init__(self, vocab_size):
        self._ids, self._last = np.arange(-(-vocab_size // 32) * 32), 0

    def add(self, token):
        self._last = token

    def forced(self):
        return []

    def allowed(self, *, may_end):
        return np.packbits((self._ids + self._last + may_end) % 3 == 0, bitorder="little")


def random_submit(seed, vocab_size, longest=40, longest_answer=6):
    """Its tokens come from a small range, so that they repeat and penalties matter."""
    chance = random.Random(seed)

    def some(**choices):
        return {name: chance.choice(values) for name, values in choices.items() if chance.random() < 0.5}

    ids = [*chance.sample(range(vocab_size - 1), 11), vocab_size - 1]
    tokens = chance.choices(ids, k=chance.randint(1, longest))
    sampling = some(top_k=[1, 2, 50, vocab_size // 2, vocab_size], min_p=[0.001, 0.2])
    sampling |= {
        "temperature": chance.choice([0, 0.6, 1, 1, 4]),
        "top_p": chance.choice([1, 1, 0.3, 0.9, 0.999]),
    }
    submit = Submit(
        attempt_id=seed + 1,
        token_ids=tokens,
        answer_start=chance.randint(1, len(tokens)),
        max_tokens=chance.randint(1, longest_answer),
        stop_ids=ids[:1],
        sampling=sampling | {"seed": chance.getrandbits(64)},
        **some(top_logprobs=[0, 1, 5, 20], prompt_top_logprobs=[0, 3]),
    )
    if chance.random() < 0.7:
        processing = some(
            presence_penalty=[-2, 1.5],
            frequency_penalty=[-1.1, 0.7],
            repetition_penalty=[0.5, 1.3],
            logit_bias=[{token: chance.uniform(-3, 12) for token in ids[:8]}, {ids[0]: 100, ids[-1]: -100}],
            min_tokens=[1, 100],
            grammar=["", "shifting"],
        )
        submit.logits_processing.CopyFrom(LogitsProcessingSpec(**{"repetition_penalty": 1} | processing))
    return submit


def sequence_of(submit, vocab_size):
    sequence = Sequence.submitted(submit, vocab_size)
    if submit.HasField("logits_processing"):
        grammar = ShiftingGrammar(vocab_size) if submit.logits_processing.grammar else None
        sequence.processor = LogitsProcessor(submit, grammar)
    return sequence


def draws_of(sequences):
    return [Draw(each.sampling, len(each.tokens), None, each.processor, each.tokens) for each in sequences]


def serve(runner, submits, *, overlap, arrivals=1, proposer=None, at_once=None, logprobs=None):
    """Returns each request's new tokens. Requests arrive at every step, so most steps are mixed, unless only
    `at_once` may run. `logprobs` gains those of each attempt and position."""
    options = runner.options
    limits = SchedulerLimits(
        page_count=runner.page_count,
        page_size=options.page_size,
        max_model_len=options.max_model_len,
        max_batch_size=options.max_batch_size,
        max_step_tokens=options.max_step_tokens,
        staging_tokens=0,
    )
    sequences = [sequence_of(submit, runner.spec.vocab_size) for submit in submits]
    scheduler, waiting, in_flight = Scheduler(limits, proposer), sequences[::-1], []
    while waiting or scheduler.sequences:
        for _ in range(min(arrivals, len(waiting), (at_once or len(submits)) - len(scheduler.sequences))):
            scheduler.add(waiting.pop(), 0)
        plan = scheduler.plan(0)
        if plan.batch:
            in_flight.append((plan, runner.launch(plan.batch, plan.draws)))
        while len(in_flight) > (overlap and bool(plan.batch) and not plan.blocks_next):
            planned, step = in_flight.pop(0)
            output = step.result()
            for row, drawn in output.logprobs.items() if logprobs is not None else ():
                sequence = planned.sampled[row]
                logprobs |= {
                    (sequence.attempt_id, n): each for n, each in enumerate(drawn, len(sequence.tokens))
                }
            scheduler.commit(planned, output.token_ids)
    answers = [sequence.tokens[sequence.prompt_len :] for sequence in sequences]
    # A step that overlapped an answer's last may have drawn one token more.
    return [
        next((answer[: n + 1] for n, token in enumerate(answer) if token in sequence.stop_ids), answer)
        for sequence, answer in zip(sequences, answers, strict=True)
    ]
