"""The models that a router can tokenise for: one for each generation of the cluster.

A request holds one model from before it is tokenised until its streams are open. The control plane keeps a
generation's workers for as long as any router has it in use.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from cluster.config.settings import Settings
from cluster.errors import BatonError, Overloaded, SetupError, Unavailable
from cluster.model.generation import SamplingDefaults, read_eos_ids, read_sampling_defaults
from cluster.model.pinning import fetch_generation
from cluster.model.pooling import read_pooling
from protos.control_pb2 import Generations, ModelGeneration
from protos.routers_pb2 import RouterModels
from router.inputs.model_export import export_model
from router.inputs.pooling import InputEncoder
from router.inputs.template import read_template
from router.inputs.tokenizer import ModelTokenizer
from router.outputs.reading import AnswerReading

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: ModelTokenizer
    reading: AnswerReading
    defaults: SamplingDefaults
    vocab_size: int
    max_model_len: int
    aliases: Sequence[str] = ()
    generation: str = ""  # Empty in a cluster that has no rollouts.
    pooling: InputEncoder | None = None  # Set if the model embeds or reranks.

    @property
    def task(self) -> str:
        return self.pooling.spec.task if self.pooling else "generate"


def load_model(settings: Settings, generation: ModelGeneration) -> ServedModel:
    """Blocks while the model's small files are fetched and its tokenizer loads."""
    settings = fetch_generation(settings, generation, weights=False)
    folder, own_tokenizer = Path(settings.model), Path(settings.tokenizer) if settings.tokenizer else None
    template = read_template(settings.chat_template) if settings.chat_template else None
    exported = export_model(folder, own_tokenizer)
    eos_ids = read_eos_ids(folder, exported["eos_token_id"])
    if own_tokenizer:  # Its chat template ends a turn with its own token.
        eos_ids |= read_eos_ids(own_tokenizer, exported["tokenizer_eos_id"])
    tokenizer = ModelTokenizer(exported, template)
    pooling = read_pooling(folder, settings.task)
    return ServedModel(
        name=settings.model_name,
        tokenizer=tokenizer,
        reading=AnswerReading(tokenizer, eos_ids, inline_reasoning=settings.inline_reasoning),
        defaults=read_sampling_defaults(folder),
        vocab_size=exported["vocab_size"],
        max_model_len=settings.context_limit(
            exported["max_position_embeddings"], pooling.max_tokens if pooling else None
        ),
        aliases=settings.model_aliases,
        generation=generation.id,
        pooling=InputEncoder(pooling, tokenizer, exported) if pooling else None,
    )


class ServedModels:
    """Serves `fixed` if it is given. Otherwise it must `follow` the control plane, and have `started`."""

    def __init__(self, settings: Settings, fixed: ServedModel | None = None) -> None:
        self._settings = settings
        self._current = fixed
        self._listed = Generations()
        self._loaded: dict[str, ServedModel] = {}
        self._failures: dict[str, str] = {}
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._holds: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self.waiting = 0  # The requests that wait for a pause to end.
        self.on_turned_away: Callable[[str], None] = lambda _: None  # It gets the request's outcome.

    @property
    def current(self) -> ServedModel:
        """The model that new requests get."""
        assert self._current
        return self._current

    @property
    def paused(self) -> bool:
        """A rollout with no spare room pauses new requests while it replaces a pool's only worker."""
        return self._listed.paused

    def answers_to(self, name: str) -> bool:
        """Clients that still use an earlier model's name must not fail after a rollout."""
        return name == self.current.name or name in self.current.aliases or name in self._listed.served_names

    async def started(self) -> None:
        while not self._current:
            if failure := self._failures.get(self._listed.serving.id):
                raise SetupError(failure)
            await self._changed.wait()

    def follow(self, generations: Generations) -> None:
        self._listed = generations
        wanted = {each.id: each for each in (generations.serving, generations.next) if each.id}
        for gone in self._loads.keys() - wanted.keys():
            self._loads.pop(gone).cancel()
            self._loaded.pop(gone, None)
            self._failures.pop(gone, None)
        for new in wanted.keys() - self._loads.keys():
            self._loads[new] = asyncio.create_task(self._load(wanted[new]))
        self._settle()

    def state(self) -> RouterModels:
        in_use = set(+self._holds)
        if not self.paused:
            in_use |= {self._listed.serving.id, self._current.generation if self._current else ""}
        return RouterModels(loaded=self._loaded, in_use=sorted(in_use - {""}), failures=self._failures)

    @asynccontextmanager
    async def hold(self, patience_s: float | None = None) -> AsyncIterator[ServedModel]:
        """Lends the current model. During a pause, it first waits `patience_s`, or else `--worker-wait`."""
        if self.paused:
            await self._wait_out_pause(self._settings.worker_wait if patience_s is None else patience_s)
        model = self.current
        self._holds[model.generation] += 1
        try:
            yield model
        finally:
            self._holds[model.generation] -= 1

    async def _wait_out_pause(self, patience_s: float) -> None:
        if self.waiting >= self._settings.max_queue:
            self.on_turned_away("refused")
            raise Overloaded(f"{self.waiting} requests are already waiting (--max-queue); try again shortly")
        self.waiting += 1
        try:
            async with asyncio.timeout(patience_s):
                while self.paused:
                    await self._changed.wait()
        except TimeoutError:
            self.on_turned_away("failed")
            raise Unavailable(
                f"no worker became ready within {patience_s:.3g} s, because a rollout is replacing them"
            ) from None
        finally:
            self.waiting -= 1

    async def _load(self, generation: ModelGeneration) -> None:
        try:
            self._loaded[generation.id] = await asyncio.to_thread(load_model, self._settings, generation)
        except Exception as error:
            log.error(
                "cannot load %s: %s", generation.name, error, exc_info=not isinstance(error, BatonError)
            )
            self._failures[generation.id] = str(error) or type(error).__name__
        self._settle()

    def _settle(self) -> None:
        self._current = self._loaded.get(self._listed.serving.id, self._current)
        self._changed.set()
        self._changed = asyncio.Event()
