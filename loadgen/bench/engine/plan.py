"""The timings as parts of a suite, with their time limits."""

from collections.abc import Collection

from cluster.errors import SetupError
from loadgen.bench.engine.shapes import SHAPES
from loadgen.bench.engine.suite import Part

TIMING = "loadgen.bench.engine.timing"
LIMIT_S = 45


def timing_parts(shapes: Collection[str] = SHAPES) -> list[Part]:
    """Baton is timed at every shape. transformers is timed only where one rank holds the whole model."""
    if unknown := [name for name in shapes if name not in SHAPES]:
        raise SetupError(f"unknown shape {unknown[0]!r}; choose from {', '.join(SHAPES)}")
    whole = [name for name in shapes if SHAPES[name].tp == 1]
    return [
        *(Part(f"engine-{name}", LIMIT_S, f"{TIMING}:time_engine", (name,)) for name in shapes),
        *(Part(f"transformers-{name}", LIMIT_S, f"{TIMING}:time_transformers", (name,)) for name in whole),
    ]
