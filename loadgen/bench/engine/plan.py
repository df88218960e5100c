"""The timings as parts of a suite, with their time limits."""

import json
from collections.abc import Collection, Sequence

from cluster.errors import SetupError
from cluster.model.hub import fetch_model
from cluster.model.json_files import read_json_object
from loadgen.bench.engine.shapes import SHAPES
from loadgen.bench.engine.suite import Part

TIMING = "loadgen.bench.engine.timing"
LIMIT_S = 45
# Each shape's quantised timings: the format of the weights, and the type of the KV cache.
QUANTIZED = {"8b": [("fp8", "fp8"), ("int8", "auto"), ("int4", "auto")], "70b-tp2": [("fp8", "fp8")]}
CALIBRATION_LIMIT_S = 1800  # A large model's steps take seconds each on a CPU.


def timing_parts(shapes: Collection[str] = SHAPES) -> list[Part]:
    """Baton is timed at every shape. transformers is timed only where one rank holds the whole model."""
    if unknown := [name for name in shapes if name not in SHAPES]:
        raise SetupError(f"unknown shape {unknown[0]!r}; choose from {', '.join(SHAPES)}")
    whole = [name for name in shapes if SHAPES[name].tp == 1]
    return [
        *(Part(f"engine-{name}", LIMIT_S, f"{TIMING}:time_engine", (name,)) for name in shapes),
        *(
            Part(f"engine-{name}-{weights}", LIMIT_S, f"{TIMING}:time_engine", (name, weights, kv))
            for name in shapes
            for weights, kv in QUANTIZED[name]
        ),
        *(Part(f"transformers-{name}", LIMIT_S, f"{TIMING}:time_transformers", (name,)) for name in whole),
    ]


def calibration_part(model: str | None, dtype: str, tp: int, thread_counts: Sequence[int]) -> Part:
    """Checks the flags and fetches the model's config here, because a part runs offline."""
    # `make gpu-check` imports this module in an image that has no pydantic.
    from cluster.config.parsing import parse_settings

    for threads in (None, *thread_counts):
        parse_settings({"dtype": dtype, "tp": tp, "threads": threads})
    config = None
    if model:
        from workers.models.loader import read_supported_spec, size_worker  # It imports torch.

        folder = fetch_model(model, weights=False)
        size_worker(read_supported_spec(folder), tp, dtype)  # This refuses what Baton cannot build.
        config = read_json_object(folder / "config.json")
    arguments = (json.dumps(config), dtype, str(tp), *map(str, thread_counts))
    return Part("calibration", CALIBRATION_LIMIT_S, "loadgen.bench.engine.calibration:time_steps", arguments)
