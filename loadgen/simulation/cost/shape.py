"""What the cost model knows of a model, read from its config alone.

Reading a shape or sizing its ranks imports transformers and torch. The shape holds only plain data and keeps
the sizes that it has measured, so a process that unpickles one needs neither.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.hub import fetch_draft
from cluster.model.memory import ShardSize
from cluster.model.pooling import detect_task
from cluster.model.spec import ModelSpec, read_model_config


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelShape:
    spec: ModelSpec  # It has neither of transformers' configs.
    dtype: str  # of activations, and of whatever is not quantised; "auto" is left to the device
    config: Mapping[str, Any]  # the contents of config.json
    _sizes: dict[tuple[int, str], list[ShardSize]] = field(default_factory=dict, compare=False)

    @property
    def caveat(self) -> str | None:
        """A sentence for the commands to print when Baton cannot serve what is simulated."""
        if unserved := self.spec.quantization and self.spec.quantization.unserved:
            return f"Baton cannot yet serve {unserved}, so these figures are a projection."
        return None

    def ranks(self, tp: int, dtype: str) -> list[ShardSize]:
        if (tp, dtype) not in self._sizes:
            from workers.models.loader import choose_spec, size_worker  # It imports torch.

            read = choose_spec(self.config, None, "auto", self.spec.model_impl, on_gpu=True)
            spec = replace(self.spec, config=read.config, whole_config=read.whole_config)
            self._sizes[tp, dtype] = [replace(size, spec=self.spec) for size in size_worker(spec, tp, dtype)]
        return self._sizes[tp, dtype]


def read_model_shape(folder: Path, settings: Settings, *, on_gpu: bool = True) -> ModelShape:
    if not settings.generates or (settings.task == "auto" and detect_task(folder) != "generate"):
        raise SetupError("only generation is simulated: serve this model, and measure it with `baton load`")
    types = settings.dtype, settings.quantization, settings.kv_cache_dtype
    shape = shape_from_config(read_model_config(folder), *types, settings.model_impl, on_gpu=on_gpu)
    if not settings.draft:
        return shape
    from workers.models.loader import with_draft  # It imports torch.

    draft = fetch_draft(settings.draft, weights=False)
    return replace(shape, spec=with_draft(shape.spec, draft, settings.quantization, on_gpu=on_gpu))


def shape_from_config(
    given: Mapping[str, Any],
    dtype: str = "auto",
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    model_impl: str = "auto",
    *,
    on_gpu: bool = True,
) -> ModelShape:
    """`given` is the contents of config.json, and the others are the settings of those names."""
    from workers.models.loader import choose_spec  # It imports torch.

    spec = choose_spec(given, quantization, kv_cache_dtype, model_impl, on_gpu=on_gpu)
    return ModelShape(spec=replace(spec, config=None, whole_config=None), dtype=dtype, config=given)  # type: ignore[arg-type]
