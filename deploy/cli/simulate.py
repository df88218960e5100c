"""`baton simulate`."""

from cluster.config.settings import DECLARATIONS, Settings
from cluster.errors import SetupError
from deploy.cli.flags import settings_flags
from loadgen.errors import LoadError
from loadgen.load.flags import Out, config_flags
from loadgen.simulation.config import WITHOUT_EFFECT, SimulationConfig

# The other flags of `baton serve` concern Ray, the network and the API's text, which are not simulated.
CLUSTER_FLAGS = [
    *(name for name, declared in DECLARATIONS.items() if declared.panel in ("Model", "Pools", "Engine")),
    *("routers", "max_queue", "worker_wait"),
]


@config_flags(file=True, file_flag="--load-config", without=(*WITHOUT_EFFECT, "max_model_len"))
@settings_flags(*CLUSTER_FLAGS)
def simulate(settings: Settings, load: SimulationConfig, out: Out = None) -> None:
    """Predict what `baton load` would measure on a cluster, from the model's config alone.

    --config is a file for `baton serve`, and --load-config is one for `baton load`.
    """
    from cluster.model.hub import fetch_model
    from loadgen.load.driver import Run
    from loadgen.load.experiment import plan
    from loadgen.load.results import make_folder
    from loadgen.report.terminal import progress_bar, say, show_page
    from loadgen.simulation import results
    from loadgen.simulation.cost.calibration import choose_hardware
    from loadgen.simulation.cost.model import CostModel
    from loadgen.simulation.cost.shape import read_model_shape
    from loadgen.simulation.experiment import context_of, simulate_experiment
    from loadgen.workload.tokens import TokenCounter

    def show(title: str, run: Run) -> None:
        done = len(run.records)
        update(
            done / run.planned, f"{title}: {done:,}/{run.planned:,} done in {run.duration_s:,.0f} simulated s"
        )

    # Reading the model takes seconds, so the other inputs are checked first.
    hardware = choose_hardware(load.gpu, load.calibrate, load.gpus_per_node, settings)
    if settings.device not in ("auto", "cuda" if hardware.on_gpu else "cpu"):
        remedy = "--calibrate with timings from that device" if hardware.on_gpu else "--gpu instead"
        raise SetupError(
            f"the device is {settings.device}, but the simulated one is {hardware.name}: "
            f"give --device auto, or {remedy}"
        )
    plan(load, TokenCounter(), None)
    model = fetch_model(settings.model, weights=False, revision=settings.revision)
    cost = CostModel(read_model_shape(model, settings, on_gpu=hardware.on_gpu), hardware)
    context = context_of(settings, cost)
    folder = make_folder(out, "simulate")

    with progress_bar() as update:
        steps = simulate_experiment(settings, cost, load, load.max_model_len or context, show)
    result, page = results.save(folder, settings, cost, load, steps)
    show_page(page)
    say(f"Report: {folder / 'report.html'}")
    if result["failed"] == result["requests"]:
        kind, tally = next(iter(result["errors"].items()))
        raise LoadError(f"every simulated request failed; most with {kind}: {tally['example']}")
