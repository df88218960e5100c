"""Two models that answer differently, and a load that checks every answer against them."""

import itertools
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from protos.inference_pb2 import GenerateRequest, SamplingParams
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.live import tokens_of

# These are long enough for KV to be transferred and cached.
PROMPTS = [
    f"{word} runs the next leg of the relay, and then hands the baton on" for word in ("Al", "Bo", "Cy")
]
ANSWER_TOKENS = 24


def two_models(folder):
    """They differ in weights and in tokenizer, so a request that crossed would match neither."""
    old, new = tiny_checkpoint(folder / "old", seed=1), tiny_checkpoint(folder / "new", seed=2)
    tokenizer = json.loads((new / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["e"], ids["t"] = ids["t"], ids["e"]
    (new / "tokenizer.json").write_text(json.dumps(tokenizer))
    return old, new


def broken_copy(model, folder):
    """Its config and tokenizer are sound, so only a worker can find out."""
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    return folder


def answers_of(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [reference_tokens(model, tokenizer.encode(prompt), ANSWER_TOKENS) for prompt in PROMPTS]


@dataclass
class Answers:
    """For each client, the name of the model that gave each of its answers."""

    by_client: list[list[str]]
    slowest_s: float = 0

    def orders(self):
        return {tuple(name for name, _ in itertools.groupby(names)) for names in self.by_client}

    def wait_for_more(self):
        """Returns once every client has sent a request after this call, and had its answer."""
        wanted, deadline = [len(names) + 2 for names in self.by_client], time.monotonic() + 60
        while any(len(names) < count for names, count in zip(self.by_client, wanted, strict=True)):
            assert time.monotonic() < deadline, "a client has stopped"
            time.sleep(0.02)


@contextmanager
def checked_load(cluster, *models, pause_s=0.02):
    """Fails if any request fails, or if an answer is not one model's own. Clients keep the first name."""
    expected, name = {model.name: answers_of(model) for model in models}, cluster.status()["model"]
    answers, over = Answers([[] for _ in PROMPTS]), threading.Event()
    sampling = SamplingParams(temperature=0, ignore_eos=True, max_tokens=ANSWER_TOKENS)

    def client(number):
        request = GenerateRequest(model=name, prompt=PROMPTS[number], sampling=sampling)
        while not over.wait(pause_s):
            began = time.monotonic()
            tokens = tokens_of(cluster.grpc.Generate(request))
            answers.slowest_s = max(answers.slowest_s, time.monotonic() - began)
            (model,) = [model for model, own in expected.items() if own[number] == tokens]
            answers.by_client[number].append(model)

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        clients = [threads.submit(client, number) for number in range(len(PROMPTS))]
        try:
            answers.wait_for_more()
            yield answers
            answers.wait_for_more()
        finally:
            over.set()
            for each in clients:
                each.result()
    counts = {model: sum(names.count(model) for names in answers.by_client) for model in expected}
    print(f"answers by model: {counts}; the slowest took {answers.slowest_s:.1f} s")
    cluster.assert_clean()
