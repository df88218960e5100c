import json
import statistics
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from loadgen.errors import LoadError
from loadgen.load.config import LoadConfig
from loadgen.load.experiment import outline, plan, workload_notes
from loadgen.workload.arrivals import PATTERNS, arrival_times
from loadgen.workload.files import read_trace
from loadgen.workload.plan import chat_workload
from loadgen.workload.tokens import TokenCounter, choose_tokenizer

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    "2023-11-16 23:59:59.5000000,400,40\r\n"
    "2023-11-17 00:00:01.7500000,5000,8\r\n"
)


def write(tmp_path, content):
    path = tmp_path / "input"
    path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)), newline="")
    return path


def lengths(workload):
    return [(turn.prompt_tokens, turn.output_tokens) for turn in workload.turns]


def shared_words(first, second):
    return next(at for at, (a, b) in enumerate(zip(first.split(), second.split(), strict=False)) if a != b)


@pytest.mark.parametrize(
    "splitter", [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace()]
)
def test_prompts_have_exactly_their_length_with_subwords_and_a_bos(words, splitter):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator(chat_workload(words, seed=9).prompts(), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    workload = chat_workload(TokenCounter(tokenizer, "bpe"), requests=100, prefix_tokens=17)
    counted = [len(tokenizer.encode(prompt)) for prompt in workload.prompts()]
    assert counted == [turn.prompt_tokens for turn in workload.turns]


def test_the_standard_workload_has_its_shape_and_follows_its_seed(words):
    prompts, outputs = zip(*lengths(chat_workload(words, requests=4000)), strict=True)
    assert (statistics.median(prompts), statistics.median(outputs)) == pytest.approx((128, 48), rel=0.06)
    assert (max(prompts), max(outputs)) == (1024, 256)
    first, again, other = (chat_workload(words, seed).prompts() for seed in (1, 1, 2))
    assert first == again
    assert len({tuple(prompt.split()[:12]) for prompt in first + other}) == 96


def test_prefixes_are_shared_within_their_group(words):
    a, b, a_again, _ = chat_workload(words, requests=4, prefix_tokens=50, prefixes=2).prompts()
    assert shared_words(a, b) < 10
    assert 50 <= shared_words(a, a_again) < 60


def test_a_missing_tokenizer_is_an_error_only_if_it_was_asked_for(tmp_path):
    counter, notes = choose_tokenizer(None, str(tmp_path))
    assert counter.name is None and "estimates" in notes[0]
    with pytest.raises(LoadError, match="cannot load the tokenizer"):
        choose_tokenizer(str(tmp_path), "model")


@pytest.mark.parametrize("pattern", PATTERNS)
def test_arrivals_have_their_rate_and_character(pattern):
    times = arrival_times(pattern, 50, 5001, seed=0)
    intervals = [later - earlier for earlier, later in pairwise(times)]
    assert (times[0], times[-1]) == pytest.approx((0, 100))
    if pattern == "ramp":
        assert sum(time < 50 for time in times) == pytest.approx(1250, abs=1)
    else:
        variation = {"constant": 0, "poisson": 1, "bursty": 3}[pattern]
        assert statistics.pstdev(intervals) * 50 == pytest.approx(variation, rel=0.1, abs=1e-6)


def test_an_azure_trace_is_scaled_in_time_and_length(tmp_path, words):
    workload = plan(LoadConfig(trace=write(tmp_path, AZURE), time_scale=2, length_scale=0.1), words, None)
    assert [each.arrival_s for each in workload.conversations] == [0, 4.5]
    assert lengths(workload) == [(40, 4), (500, 1)]


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + AZURE.replace(",", ";") + ";;\r\n\r\n",
        "Exported trace\n\n" + AZURE.replace(",", "\t").lower(),
        'Generated Tokens,note,context_tokens,Timestamp\n8,"a, b",5.0E+03,12.25\n40,, 400 ,10\n',
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,ChatGPT,400,40,440,Conversation log\n7.25,GPT-4,5000,8,5008,API log\n",
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens\n"
        "19440110.0,,43,GPT-4,400,40\n19440112.25,s1,2,GPT-4,5000,8\n",
        '[{"timestamp": 0, "input_length": 400, "output_length": 40},\n'
        ' {"timestamp": 2250, "input_length": 5000, "output_length": 8}]',
    ],
)
def test_other_spellings_of_a_trace_read_the_same(tmp_path, variant):
    rows = read_trace(write(tmp_path, variant))
    assert [(r.arrival_s, r.turns[0].prompt_tokens, r.turns[0].output_tokens) for r in rows] == [
        (0, 400, 40),
        (2.25, 5000, 8),
    ]


@pytest.mark.parametrize("scale", [1, 0.125])
def test_equal_hash_ids_give_equal_prefixes(tmp_path, words, scale):
    rows = [
        {"timestamp": 1000 * at, "input_length": length, "output_length": 8, "hash_ids": ids}
        for at, (length, ids) in enumerate([(1200, [0, 1, 2]), (1104, [0, 1, 3]), (800, [0, 4]), (400, [5])])
    ]
    config = LoadConfig(trace=write(tmp_path, rows), length_scale=scale)
    workload = plan(config, words, None)
    first, *others = prompts = workload.prompts()
    assert [len(prompt.split()) for prompt in prompts] == [row["input_length"] * scale for row in rows]
    for other, blocks in zip(others, (2, 1, 0), strict=True):
        assert 0 <= shared_words(first, other) - blocks * 512 * scale < 10
    assert outline(config, workload, None)["repeated_prefix_fraction"] == pytest.approx(1536 / 3504)
    assert workload.conversations[-1].arrival_s == 3


def test_rows_beyond_the_context_are_shortened_and_counted(tmp_path, words):
    config = LoadConfig(
        trace=write(tmp_path, AZURE + "2023-11-17 00:00:02,900,900\n2023-11-17 00:00:03,9,900")
    )
    workload = plan(config, words, 500)
    assert lengths(workload) == [(400, 40), (492, 8), (250, 250), (9, 491)]
    assert workload_notes(config, workload, 500) == [
        "Shortened to fit the context of 500 tokens: 3 of the requests."
    ]


def test_the_users_prompts_are_sent_as_they_are_or_left_out(tmp_path, words):
    rows = [
        {"prompt": "é 漢\n🚀", "max_tokens": 5},
        {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6},
        {"prompt": "long " * 300},
    ]
    config = LoadConfig(prompts=write(tmp_path, rows))
    workload = plan(config, words, 200)
    assert (workload.prompts(), workload.skipped) == (["é 漢\n🚀", "Hello"], 1)
    assert [turn.output_tokens for turn in workload.turns] == [5, 6]
    steps = [plan(config, words, 200, edition).prompts()[0] for edition in (1, 2)]
    assert steps[0] != steps[1] and all(step.endswith("é 漢\n🚀") for step in steps)


def said(*pairs):
    return {"conversations": [{"from": who, "value": text} for who, text in pairs]}


SHAREGPT = [
    said(("system", "Be brief"), ("human", "One"), ("gpt", "a b c"), ("User ", "Two"), ("chatgpt", "d e")),
    said(),
    said(("gpt", "the end of an earlier part"), ("human", "Three"), ("gpt", "f \ud83d")),
]


@pytest.mark.parametrize("content", [json.dumps(SHAREGPT), json.dumps(SHAREGPT, indent=2), SHAREGPT])
def test_sharegpt_chats_are_replayed_turn_by_turn_with_their_recorded_lengths(tmp_path, words, content):
    path = write(tmp_path, content)
    workload = plan(LoadConfig(prompts=path, think_time=1), words, 4096)
    assert [[turn.output_tokens for turn in each.turns] for each in workload.conversations] == [[3, 2], [2]]
    first, second, third = workload.turns
    history = (*workload.request(first).prompt, ("assistant", "Yes"))
    assert workload.request(second, history).prompt == (
        ("system", "Be brief"),
        ("user", "One"),
        ("assistant", "Yes"),
        ("user", "Two"),
    )
    assert workload.request(third).prompt == (("user", "Three"),)
    chosen = plan(LoadConfig(prompts=path, output_tokens="7", requests=4), words, None)
    assert (chosen.prompts(), {turn.output_tokens for turn in chosen.turns}) == (
        ["One", "Two", "Three", "One"],
        {7},
    )


def test_spec_benchs_turns_and_text_parts_are_read(tmp_path, words):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    rows = [{"question_id": 81, "turns": ["One", "Two"]}, {"messages": [{"role": "user", "content": parts}]}]
    workload = plan(LoadConfig(prompts=write(tmp_path, rows)), words, None)
    assert workload.prompts() == ["One", "Two", "Hello"]
    assert [len(conversation.turns) for conversation in workload.conversations] == [2, 1]


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("trace", "", "neither an Azure trace"),
        ("trace", AZURE.splitlines()[0], "no requests"),
        ("trace", AZURE + "01/02/2023 10:00,1,1", "line 4: TIMESTAMP is '01/02/2023 10:00'"),
        ("trace", AZURE + "2023-11-17,1.000,1", "line 4: ContextTokens is '1.000'"),
        ("trace", AZURE + "2023-11-17,1,000,1", "line 4: 4 values under 3"),
        ("trace", AZURE + "2023-11-17,5", "line 4: GeneratedTokens is missing"),
        ("trace", '{"timestamp": NaN}', "line 1: timestamp is nan"),
        ("trace", "TIMESTAMP,ContextTokens\n0,1", "line 1: there is no column GeneratedTokens"),
        ("trace", '\n{"timestamp": 0, "input_length": -1}', "line 2: input_length is -1"),
        ("prompts", '{"prompt": "a"}\n{"prompt": ', "line 2: not one JSON object"),
        ("trace", "Timestamp,Model,Request tokens\n0,a,1", "line 1: there is no column Response tokens"),
        ("trace", SHAREGPT, "give the file to --prompts"),
        ("prompts", '\n[\n\n{"prompt": "a"},\n{"prompt" "b"}]', "line 5: not one JSON array"),
        ("prompts", '[{"prompt": "a"}, 3]', "item 2: expected one JSON object"),
        ("prompts", '[{"conversations": [{"from": "human"}]}]', "item 1: each message needs"),
        ("prompts", [said(("customer", "a"))], "line 1: a message is from 'customer'"),
        ("prompts", '[{"conversations": []}]', "holds no prompts"),
        ("prompts", '{"turns": ["a", 1]}', "a list of texts"),
        (
            "prompts",
            [{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}],
            "only text parts",
        ),
        ("prompts", '{"text": "a"}', 'line 1: give either "prompt"'),
        ("prompts", '{"prompt": "a", "max_tokens": 0}', "line 1: max_tokens is 0"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, words, option, content, message):
    with pytest.raises(LoadError, match=message):
        plan(LoadConfig(**{option: write(tmp_path, content)}), words, None)
