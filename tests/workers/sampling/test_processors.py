import json
import math
import subprocess
import sys
import threading
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from cluster.errors import InvalidRequest
from cluster.requests import Sampling
from protos.worker_pb2 import LogitsProcessingSpec, Submit
from tests.support import tokenizers as models
from tests.support.checkpoints import byte_tokenizer
from tests.support.logits_reference import processed
from workers.sampling.draw import Draw
from workers.sampling.host import HostSampler
from workers.sampling.processors import LogitsProcessorFactory

VOCAB_SIZE = 333  # The tokenizer has 259: the bytes, then special tokens.
EOS_IDS = [256, 258]
PROMPT = [5, 9, 9, 200]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "漢", None]}, "maxItems": 3},
    },
    "required": ["name", "size", "tags"],
    "additionalProperties": False,
}
COMPACT_JSON = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})
regex = LLMatcher.grammar_from_regex


@pytest.fixture(scope="module")
def processors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    byte_tokenizer().save_pretrained(folder)
    return LogitsProcessorFactory(folder, VOCAB_SIZE, frozenset(EOS_IDS))


def submit(answer=(), stop_ids=EOS_IDS, **logits_processing):
    return Submit(
        token_ids=[*PROMPT, *answer],
        answer_start=len(PROMPT),
        stop_ids=stop_ids,
        logits_processing=LogitsProcessingSpec(**{"repetition_penalty": 1} | logits_processing),
    )


def updated(processor, answer, logits):
    logits = logits.to(torch.float32, copy=True)
    processor.apply(logits.numpy(), [*PROMPT, *answer])
    return logits


def possible(processor, answer=b""):
    return set(updated(processor, answer, torch.zeros(VOCAB_SIZE)).isfinite().nonzero()[:, 0].tolist())


def draw_tokens(logits, draws):
    tokens = torch.zeros(len(draws), dtype=torch.int32)
    assert HostSampler().sample(logits, draws, tokens) == {}
    return tokens.tolist()


def noise(*shape, seed=0):
    return 3 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "logits_processing",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.7},
        {"repetition_penalty": 1.3},
        {"logit_bias": {9: -100, 332: 4}},
        {
            "presence_penalty": -1,
            "frequency_penalty": 2,
            "repetition_penalty": 0.6,
            "logit_bias": {9: 2, 1: -3},
        },
    ],
)
def test_penalties_match_the_reference_wherever_the_answer_began(processors, logits_processing):
    answer, logits = np.random.default_rng(0).integers(0, 30, 60).tolist(), noise(VOCAB_SIZE).bfloat16()
    running = processors.build(submit(**logits_processing))
    for length in (0, 1, 1, 2, 3, 17, 60):
        expected = processed(logits, PROMPT, answer[:length], **logits_processing)
        resumed = processors.build(submit(answer[: length // 2], **logits_processing))
        for processor in (running, resumed):
            torch.testing.assert_close(updated(processor, answer[:length], logits), expected)


def test_a_step_reads_only_the_new_tokens(processors):
    processor = processors.build(submit(b"a" * 500, frequency_penalty=1, grammar=regex("a*b")))
    logits = np.zeros(VOCAB_SIZE, np.float32)
    updated(processor, b"a" * 500, noise(VOCAB_SIZE))
    processor.apply(logits, [None] * (len(PROMPT) + 500) + [ord("a")])
    assert logits[np.isfinite(logits)].tolist() == [-501, 0]


def test_min_tokens_counts_the_whole_answer_and_beats_a_bias(processors):
    processor = processors.build(submit(b"ab", min_tokens=3, logit_bias={258: 100}))
    assert possible(processor, b"ab") == set(range(VOCAB_SIZE)) - set(EOS_IDS)
    assert updated(processor, b"abc", noise(VOCAB_SIZE)).argmax() == 258


def test_each_row_of_a_large_batch_gets_its_own_update(processors):
    logits, draws, expected = noise(70, VOCAB_SIZE), [], []
    raw = logits.clone()
    for row in range(70):
        logits_processing = [None, {"logit_bias": {row: 100}}, {"grammar": regex(f"\\x{row:02x}")}][row % 3]
        processor = logits_processing and processors.build(submit(**logits_processing))
        sampling = (
            Sampling(1.0, top_k=50, top_p=0.9, seed=row) if logits_processing and row % 2 else Sampling()
        )
        draws.append(Draw(sampling, len(PROMPT), processor=processor, tokens=PROMPT))
        expected.append(row if logits_processing else int(raw[row].argmax()))
    assert draw_tokens(logits, draws) == expected
    assert torch.equal(logits, raw)


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_extreme_settings_leave_logits_finite(processors, penalty):
    processor = processors.build(submit(repetition_penalty=penalty, logit_bias={5: 1e300, 9: -1e300}))
    assert updated(processor, [], noise(VOCAB_SIZE)).isfinite().all()


def test_sampled_answers_follow_a_schema_and_end(processors):
    samplings = [Sampling(), Sampling(1e30), Sampling(1.0, top_k=300), Sampling(2.0, top_p=0.95, min_p=0.01)]
    running = {
        (sampling, processors.build(submit(grammar=COMPACT_JSON, logit_bias={257: 100, 300: 100}))): list(
            PROMPT
        )
        for sampling in [replace(sampling, seed=seed) for sampling in samplings for seed in range(3)]
    }
    for step in range(120):
        draws = [
            Draw(how, len(tokens), None, processor, tokens) for (how, processor), tokens in running.items()
        ]
        drawn = draw_tokens(noise(len(draws), VOCAB_SIZE, seed=step), draws)
        for tokens, token in zip(running.values(), drawn, strict=True):
            tokens.append(token)
    texts = {
        bytes(token for token in tokens[len(PROMPT) :] if token not in EOS_IDS) for tokens in running.values()
    }
    assert len(texts) == 12 and all(tokens[-1] in EOS_IDS for tokens in running.values())
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("pattern", "answer", "settings", "expected"),
    [
        ("ab?", b"", {}, [*b"a"]),
        ("ab?", b"a", {}, [*b"b", *EOS_IDS]),
        ("ab?", b"ab", {}, EOS_IDS),
        ("ab?", b"a", {"min_tokens": 9}, [*b"b"]),
        ("ab?", b"ab", {"min_tokens": 9}, EOS_IDS),
        ("ab?", b"ab", {"stop_ids": [7]}, [7]),
        ("[ab]c", b"", {"stop_ids": [*b"a"]}, [*b"b"]),
        ("ac", b"", {"stop_ids": [*b"a"]}, [*b"a"]),
        ("ab?", b"ab", {"stop_ids": []}, EOS_IDS),
        ("ab?", [*b"a", 256, 258], {"stop_ids": []}, EOS_IDS),
        ("(?s:.*)", b"", {}, [*range(128), *range(0xC2, 0xF5), *EOS_IDS]),
    ],
)
def test_how_a_grammar_ends(processors, pattern, answer, settings, expected):
    for delivered in (b"", answer):
        processor = processors.build(submit(delivered, grammar=regex(pattern), **settings))
        assert possible(processor, answer) == set(expected)


@pytest.mark.parametrize("kind", models.KINDS)
def test_tokens_of_several_bytes_and_a_padded_vocabulary(tmp_path, kind):
    folder = models.write_tokenizer(tmp_path, kind)
    request = submit(stop_ids=[models.EOS], grammar=regex("( hello| world|é){3}"))
    processor, tokens = (
        LogitsProcessorFactory(folder, 512, frozenset({models.EOS, models.SECOND_EOS})).build(request),
        list(PROMPT),
    )
    while tokens[-1] != models.EOS:
        draw = Draw(Sampling(), len(tokens), None, processor, tokens)
        tokens += draw_tokens(noise(1, 512, seed=len(tokens)), [draw])
    text = models.one_shot(kind, tokens[len(PROMPT) :])
    assert sum(text.count(word) for word in ("hello", "world", "é")) == 3


def test_a_failed_grammar_fails_its_own_draw_alone(processors):
    tokens = [*PROMPT, *b"x"]
    draws = [
        Draw(Sampling(), len(tokens), None, processors.build(submit(grammar=regex(pattern))), tokens)
        for pattern in ("xy", "ab")
    ]
    for _ in range(2):
        drawn = torch.zeros(2, dtype=torch.int32)
        failures = HostSampler().sample(noise(2, VOCAB_SIZE), draws, drawn)
        assert drawn[0] == ord("y") and list(failures) == [1]
        assert "grammar" in failures[1]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (submit(grammar="start: ("), "grammar"),
        (submit(grammar=LLMatcher.grammar_from_json_schema({"type": "colour"})), "colour"),
        (submit(b"x", grammar=regex("ab")), "grammar"),
        (submit(logit_bias={VOCAB_SIZE: 1}), "vocabulary"),
        (submit(stop_ids=[VOCAB_SIZE], min_tokens=1), "vocabulary"),
        (submit(logit_bias={1: math.nan}), "finite"),
        (submit(repetition_penalty=0), "repetition_penalty"),
        (submit(stop_ids=range(VOCAB_SIZE), min_tokens=1), "min_tokens"),
    ],
)
def test_bad_logits_processing_is_refused(processors, request_, message):
    with pytest.raises(InvalidRequest, match=message):
        processors.build(request_)


def test_other_threads_run_while_a_grammar_compiles(processors, monkeypatch):
    """With switching turned off, this thread can only go on if the compiler lets go of the GIL."""
    fields = {f"k{i}": {"type": "string", "pattern": f"^[a-z]{{{i % 50}}}x{i}$"} for i in range(500)}
    request = submit(grammar=LLMatcher.grammar_from_json_schema({"type": "object", "properties": fields}))
    compiling, events = threading.Event(), []

    def compile_(*args, **options):
        compiling.set()
        matcher = LLMatcher(*args, **options)
        events.append("compiled")
        return matcher

    monkeypatch.setattr("workers.sampling.grammar.LLMatcher", compile_)
    builder, interval = threading.Thread(target=processors.build, args=[request]), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        builder.start()
        assert compiling.wait(60)
        events.append("ran")
    finally:
        sys.setswitchinterval(interval)
        builder.join()
    assert events == ["ran", "compiled"]


def test_without_a_tokenizer_only_grammars_are_refused(tmp_path):
    processors = LogitsProcessorFactory(tmp_path, VOCAB_SIZE, frozenset(EOS_IDS))
    assert 258 not in possible(processors.build(submit(min_tokens=1)))
    with pytest.raises(InvalidRequest, match=r"cannot follow a grammar: .*tokenizer"):
        processors.build(submit(grammar=regex("a")))


def test_without_llguidance_only_grammars_are_refused():
    script = """
import sys; sys.modules["llguidance"] = None
from protos.worker_pb2 import Submit
from workers.sampling.processors import LogitsProcessorFactory
processors = LogitsProcessorFactory(None, 10, frozenset())
biased = processors.build(Submit(logits_processing={"repetition_penalty": 1, "logit_bias": {3: 1}}))
print(biased.biases_at(0)[:, 0])
processors.build(Submit(logits_processing={"repetition_penalty": 1, "grammar": "start: /a/"}))
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout == "[3]\n"
    assert "InvalidRequest: this worker cannot follow a grammar: import of llguidance" in child.stderr
