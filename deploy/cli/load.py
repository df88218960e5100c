"""`baton load` and `baton report`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer.models import OptionInfo

from cluster.errors import BatonError
from loadgen.errors import LoadError
from loadgen.load.config import DEFAULT_URL, LoadConfig, load_config

INTERRUPTED = 130
DEFAULT = LoadConfig()
SERVER, WHAT, WHEN, TARGETS, OUTPUT = "Server", "What to send", "When to send it", "Goodput", "Results"


def option(panel: str, text: str) -> OptionInfo:
    return typer.Option(help=text, rich_help_panel=panel)


Url = Annotated[
    str, option(SERVER, "http://HOST:PORT of an OpenAI-compatible server, or Baton's grpc://HOST:PORT.")
]
Model = Annotated[str | None, option(SERVER, "Default: the first that the server lists.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="BATON_API_KEY", help="Sent as a bearer token.", rich_help_panel=SERVER)
]
Tokenizer = Annotated[
    str | None,
    option(SERVER, "A Hugging Face id, a folder, a tokenizer.json, or none. Default: the model's name."),
]
Context = Annotated[int | None, option(SERVER, "The context limit in tokens. Default: what the server says.")]
Timeout = Annotated[float, option(SERVER, "Seconds after which a request has failed.")]
PromptTokens = Annotated[str, option(WHAT, "N, uniform:LOW,HIGH or lognormal:MEDIAN,SIGMA,CAP.")]
OutputTokens = Annotated[str, option(WHAT, "Likewise, for answers.")]
Seed = Annotated[int, option(WHAT, "Decides lengths, words and arrivals.")]
Out = Annotated[Path | None, option(OUTPUT, "The folder for results. Default: a new one in ./results.")]


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        from loadgen.report.terminal import plain

        raise BatonError(plain(str(error)).plain) from None


def load(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    model: Model = None,
    api_key: ApiKey = None,
    tokenizer: Tokenizer = None,
    max_model_len: Context = None,
    timeout: Timeout = DEFAULT.timeout,
    trace: Annotated[Path | None, option(WHAT, "Replay an Azure CSV or a Mooncake JSONL trace.")] = None,
    prompts: Annotated[Path | None, option(WHAT, "A JSONL file of `prompt` or `messages`.")] = None,
    requests: Annotated[int | None, option(WHAT, "How many. Default: 48, or the whole file.")] = None,
    prompt_tokens: PromptTokens = DEFAULT.prompt_tokens,
    output_tokens: OutputTokens = DEFAULT.output_tokens,
    length_scale: Annotated[float, option(WHAT, "Multiplies lengths.")] = DEFAULT.length_scale,
    prefix_tokens: Annotated[int, option(WHAT, "Put a shared prefix of this length before prompts.")] = 0,
    prefixes: Annotated[int, option(WHAT, "How many different shared prefixes.")] = DEFAULT.prefixes,
    turns: Annotated[int, option(WHAT, "Requests in each chat, which carries its history.")] = DEFAULT.turns,
    think_time: Annotated[float, option(WHAT, "Seconds between an answer and the next turn.")] = 0,
    chat: Annotated[bool, option(WHAT, "Send prompts as chat messages.")] = DEFAULT.chat,
    ignore_eos: Annotated[bool, option(WHAT, "Make answers run to their full length.")] = DEFAULT.ignore_eos,
    seed: Seed = DEFAULT.seed,
    concurrency: Annotated[
        int | None, option(WHEN, "Streams of the closed loop (default 16), or a cap on an open one.")
    ] = None,
    rate: Annotated[float | None, option(WHEN, "Open loop of this many requests a second.")] = None,
    arrivals: Annotated[str, option(WHEN, "poisson, bursty, constant or ramp.")] = DEFAULT.arrivals,
    duration: Annotated[float | None, option(WHEN, "Seconds of arrivals, instead of --requests.")] = None,
    time_scale: Annotated[float, option(WHEN, "Multiplies the gaps between arrivals.")] = DEFAULT.time_scale,
    warmup: Annotated[int, option(WHEN, "Unmeasured requests to send first.")] = DEFAULT.warmup,
    sweep: Annotated[bool, option(TARGETS, "Find the highest rate at which 90% meet the targets.")] = False,
    sweep_steps: Annotated[int, option(TARGETS, "The most rates to try.")] = DEFAULT.sweep_steps,
    slo_ttft_ms: Annotated[float, option(TARGETS, "Time to first token; 0 for none.")] = DEFAULT.slo_ttft_ms,
    slo_tpot_ms: Annotated[
        float, option(TARGETS, "Time per output token; 0 for none.")
    ] = DEFAULT.slo_tpot_ms,
    slo_e2e_ms: Annotated[float, option(TARGETS, "End-to-end latency; 0 for none.")] = DEFAULT.slo_e2e_ms,
    label: Annotated[str | None, option(OUTPUT, "The run's name in reports. Default: its folder's.")] = None,
    out: Out = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of these settings. Flags override it.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Describe the workload and send nothing.")
    ] = False,
) -> None:
    """Measure a server's latency, throughput and goodput."""
    import asyncio

    flags = {
        name: Path(value) if name in ("trace", "prompts") else value
        for name, value in context.params.items()
        if hasattr(DEFAULT, name)
        and (source := context.get_parameter_source(name))
        and source.name != "DEFAULT"
    }
    with one_line_errors():
        settings = load_config(config, flags)
        if dry_run:
            _describe(settings)
        else:
            asyncio.run(_measure(settings, api_key, out))


def _describe(config: LoadConfig) -> None:
    from loadgen.load.experiment import outline, plan, workload_notes
    from loadgen.report.load import outline_rows
    from loadgen.report.page import Table
    from loadgen.report.terminal import say, show_table
    from loadgen.workload.tokens import choose_tokenizer

    counter, notes = choose_tokenizer(
        config.tokenizer or (None if config.model else "none"), config.model or ""
    )
    workload = plan(config, counter, config.max_model_len)
    show_table(Table([], outline_rows(outline(config, workload, config.max_model_len)), numeric=False))
    for note in (notes if config.prompts else []) + workload_notes(config, workload, config.max_model_len):
        say(f"Note: {note}", "yellow")


async def _measure(config: LoadConfig, api_key: str | None, out: Path | None) -> None:
    from loadgen.clients import connect
    from loadgen.load import results
    from loadgen.load.driver import Run
    from loadgen.load.experiment import plan, run_experiment
    from loadgen.report.load import load_page
    from loadgen.report.terminal import progress_bar, say, show_page, stop_on_signal
    from loadgen.workload.tokens import TokenCounter, choose_tokenizer

    def show(title: str, run: Run) -> None:
        update(
            len(run.records) / run.planned,
            f"{title}: {len(run.records):,}/{run.planned:,} done, {run.failed:,} failed, "
            f"{run.in_flight:,} in flight, {run.output_tokens / run.duration_s:,.0f} tokens/s",
        )

    plan(config, TokenCounter(), None)  # a fault in a file is reported before the server is troubled
    async with connect(config.url, model=config.model, api_key=api_key, timeout_s=config.timeout) as client:
        counter, notes = choose_tokenizer(config.tokenizer, client.model)
        folder = results.make_folder(out, "load")
        stop = stop_on_signal()
        with progress_bar() as update:
            steps = await run_experiment(config, client, counter, stop, show)
    label = config.label or folder.resolve().name
    result, charts = results.gather(config, steps, client.model, counter.name, notes, label)
    results.save(folder, result, charts, steps)
    page = load_page([(result, charts)])
    (folder / "report.html").write_text(page.html(), encoding="utf-8")
    show_page(page)
    say(f"Report: {folder / 'report.html'}")
    if stop.is_set():
        raise typer.Exit(INTERRUPTED)
    if result["failed"] == result["requests"]:
        kind, tally = next(iter(result["errors"].items()))
        raise LoadError(f"every request failed; most with {kind}: {tally['example']}")


def report(
    folders: Annotated[list[Path], typer.Argument(help="Folders that `baton load` wrote.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("comparison.html"),
) -> None:
    """Put load tests side by side in one HTML page."""
    from loadgen.load import results
    from loadgen.report.load import load_page
    from loadgen.report.terminal import say, show_page

    with one_line_errors():
        runs = [results.read(folder) for folder in folders]
        labels = [result["label"] for result, _ in runs]
        for position, (result, _) in enumerate(runs, 1):
            if labels.count(result["label"]) > 1:
                result["label"] += f" ({position})"
        page = load_page(runs)
        try:
            out.write_text(page.html(), encoding="utf-8")
        except OSError as error:
            raise LoadError(f"cannot write {out}: {error.strerror}") from None
    show_page(page)
    say(f"Report: {out}")
