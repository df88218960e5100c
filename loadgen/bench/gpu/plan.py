"""The parts and their time limits, which with the machine's description come to under eight minutes."""

from collections.abc import Collection

from cluster.errors import SetupError
from loadgen.bench.gpu.shapes import SHAPES
from loadgen.bench.gpu.suite import Part

CHECKS = [
    Part("kernels", 50, "loadgen.bench.gpu.checks.kernels:check_kernels"),
    Part("graphs", 30, "loadgen.bench.gpu.checks.model:check_graphs"),
    Part("logits", 55, "loadgen.bench.gpu.checks.model:check_logits"),
    Part("link", 35, "loadgen.bench.gpu.checks.link:check_link"),
    Part("hand-off", 50, "loadgen.bench.gpu.checks.serving:check_hand_off", ("1",)),
    Part("tp2", 70, "loadgen.bench.gpu.checks.serving:check_hand_off", ("2",)),
]


def timing_parts(shapes: Collection[str] = SHAPES) -> list[Part]:
    """transformers runs only the shapes that are a whole model."""
    if unknown := [name for name in shapes if name not in SHAPES]:
        raise SetupError(f"unknown shape {unknown[0]!r}; choose from {', '.join(SHAPES)}")
    ours = [Part(f"engine-{name}", 45, "loadgen.bench.gpu.timing:time_engine", (name,)) for name in shapes]
    whole = [name for name in shapes if SHAPES[name].tp == 1]
    function = "loadgen.bench.gpu.timing:time_transformers"
    return ours + [Part(f"transformers-{name}", 45, function, (name,)) for name in whole]
