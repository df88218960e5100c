"""Texts embedded a second, against sentence-transformers: a corpus at once, and one text at a time."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import numpy as np
import orjson

from cluster.model.hub import fetch_model
from loadgen.bench.measure import measure
from loadgen.bench.outcome import Keep, Outcome, Ratio, shown
from loadgen.bench.servers import ServersUnderTest, in_turn
from loadgen.errors import LoadError
from loadgen.report.page import Page, Section, Table
from loadgen.report.svg import number
from loadgen.workload.plan import Workload, chat_workload
from loadgen.workload.tokens import load_tokenizer

BATON, PEER = "Baton", "sentence-transformers"
WARMUP_TEXTS = 64


@dataclass(frozen=True)
class Setup:
    model: str
    texts: int
    single_texts: int
    clients: int
    text_tokens: str
    pairs: int
    serve_flags: Sequence[str]


@dataclass
class Findings:
    mean_tokens: float
    # Texts a second, by side and then by pair.
    corpus: dict[str, list[float]] = field(default_factory=lambda: {BATON: [], PEER: []})
    singly: dict[str, list[float]] = field(default_factory=lambda: {BATON: [], PEER: []})
    largest_difference: float = 0.0  # between any two numbers of the sides' vectors


def compare(setup: Setup, python: Path, say: Callable[[str], None], keep: Keep) -> None:
    """`python` has sentence-transformers. Neither side's time includes loading the model."""
    folder = str(fetch_model(setup.model, weights=True))
    counter = load_tokenizer(folder)

    def workload(seed: int, count: int) -> Workload:
        return chat_workload(counter, seed, count, prompt_tokens=setup.text_tokens).pooled("embed")

    found = Findings(mean(turn.prompt_tokens for turn in workload(0, setup.texts).turns))
    with (
        TemporaryDirectory() as scratch,
        ServersUnderTest(say) as servers,
        _start_peer(python, folder) as peer,
    ):
        vectors = Path(scratch, "peer.npy")
        _encode(peer, workload(-1, WARMUP_TEXTS).prompts(), vectors, singly=False)
        servers.start_baton(BATON, [folder, *setup.serve_flags])
        with servers.turn(BATON) as url:
            measure(url, workload(-1, WARMUP_TEXTS), setup.clients)
        for pair in range(setup.pairs):
            corpus, singles = (
                workload(2 * pair, setup.texts).prompts(),
                workload(2 * pair + 1, setup.single_texts),
            )
            for side in in_turn((BATON, PEER), pair):
                if side == BATON:
                    with servers.turn(BATON) as url:
                        singly = measure(url, singles, setup.clients).duration_s
                        whole, ours = _batch(url, corpus, Path(scratch, str(pair)))
                else:
                    singly = _encode(peer, singles.prompts(), vectors, singly=True)
                    whole = _encode(peer, corpus, vectors, singly=False)
                found.corpus[side].append(setup.texts / whole)
                found.singly[side].append(setup.single_texts / singly)
                rates = f"{found.corpus[side][-1]:,.1f} at once, {found.singly[side][-1]:,.1f} singly"
                say(f"pair {pair + 1}, {side}: texts a second: {rates}")
            found.largest_difference = max(
                found.largest_difference, float(abs(ours - np.load(vectors)).max())
            )
            keep(_outcome(setup, found))


def _start_peer(python: Path, folder: str) -> "subprocess.Popen[str]":
    command = [str(python), "-P", str(Path(__file__).with_name("embedding_peer.py")), folder]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    except OSError as error:
        raise LoadError(f"cannot run --python {python}: {error.strerror}") from None


def _encode(peer: "subprocess.Popen[str]", texts: list[str], out: Path, *, singly: bool) -> float:
    """Returns the seconds that the peer took."""
    assert peer.stdin and peer.stdout
    try:
        print(json.dumps({"texts": texts, "singly": singly, "out": str(out)}), file=peer.stdin, flush=True)
        return float(peer.stdout.readline())
    except (BrokenPipeError, ValueError):
        raise LoadError("sentence-transformers failed: is it installed for --python?") from None


def _batch(url: str, texts: list[str], stem: Path) -> tuple[float, np.ndarray]:
    """The seconds that the whole command takes, with one text in each row, and its vectors."""
    rows, answers = stem.with_suffix(".in"), stem.with_suffix(".out")
    with rows.open("wb") as file:
        for index, text in enumerate(texts):
            row = {"custom_id": str(index), "url": "/v1/embeddings", "body": {"input": text}}
            file.write(orjson.dumps(row) + b"\n")
    began = time.perf_counter()
    command = [sys.executable, "-P", "-m", "deploy.cli.main", "batch", str(rows), str(answers), "--url", url]
    job = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if job.returncode:
        raise LoadError(f"baton batch failed: {job.stderr.strip()}")
    done = sorted(map(orjson.loads, answers.read_bytes().splitlines()), key=lambda row: row["line"])
    if errors := [row["error"]["message"] for row in done if row["error"]]:
        raise LoadError(f"a row failed, so the job is no measurement: {errors[0]}")
    return seconds, np.array([row["response"]["body"]["data"][0]["embedding"] for row in done])


def _outcome(setup: Setup, found: Findings) -> Outcome:
    ways = {
        f"{setup.texts:,} texts: baton batch, and one encode": found.corpus,
        f"One text a call: {setup.clients} clients, and encode in turn": found.singly,
    }
    ratios = [Ratio.of(rates[BATON], rates[PEER]) for rates in ways.values()]
    rows = [
        [title, number(median(rates[BATON])), number(median(rates[PEER])), shown(ratio)]
        for (title, rates), ratio in zip(ways.items(), ratios, strict=True)
    ]
    section = Section("Texts a second", table=Table(["", BATON, PEER, "Ratio (range)"], rows))
    subtitle = (
        f"{' '.join([setup.model, *setup.serve_flags])}. Medians of {len(found.corpus[BATON])} pairs. "
        f"A text has {found.mean_tokens:.0f} tokens on average, "
        f"and the two sides' vectors differ by at most {found.largest_difference:.1e}."
    )
    named = {name: ratio and asdict(ratio) for name, ratio in zip(("corpus", "singly"), ratios, strict=True)}
    return Outcome(
        {"setup": asdict(setup), **asdict(found), "ratios": named},
        Page("Embeddings", subtitle, verdicts=[], tiles=[], notes=[], sections=[section]),
    )
