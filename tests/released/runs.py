"""The command lines that wrote the stored results. Each runs in a folder that holds a model named `tiny`."""

import json
import shlex
import signal
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from deploy.cli.main import app

CONFIG = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
LOAD = "load --config load.yaml --url {url} --out load"
SOAK = "soak --url {url} --tokenizer tiny --duration 0.2 --concurrency 2 --output-tokens 4 --out soak"
BATCH = "batch in.jsonl out.jsonl --url {url} --concurrency 1"
FIT = "fit tiny --gpu 1 --json"
BENCHMARKS = {
    "batching": "tiny --rounds 1 --requests 2 --slots 2 --rate 1000 --length-scale 0.1 --out .",
    "goodput": "tiny --workload answer-heavy --load 1 --duration 0.01 --length-scale 0.1 --out .",
    "prefix": "tiny --pairs 1 --prefix-tokens 32 --out .",
    "peers": "tiny --peer 'stand-in {port}' --row single --pairs 1 --single-requests 2 --out .",
    "chat": "tiny --pairs 1 --requests 2 --out .",
    "scale": "tiny --size 0.005 --out .",
    "engine": "--shape 8b --out engine.json",
}


def write_weightless_model(folder):
    """Enough of a model for the commands that only count tokens."""
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    Path(folder, "model.safetensors").touch()
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{folder}/tokenizer.json")


def baton(command_line):
    """Runs a command in this process, puts back the signal handlers that it sets, and returns its output."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        result = CliRunner().invoke(app, shlex.split(command_line), catch_exceptions=False)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert result.exit_code == 0, result.output
    return result.stdout
