"""Cost models for tests of a simulated cluster."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

from cluster.model.cache_spec import CacheSpec, LayerCache
from loadgen.simulation.cost.hardware import Hardware
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.cost.shape import shape_from_config
from tests.support.checkpoints import LLAMA_70B


@cache
def llama_70b():
    """On nodes of eight H100s."""
    return CostModel(shape_from_config(LLAMA_70B), Hardware.named("h100"))


@dataclass
class FlatCost:
    """Stands for both a `CostModel` and its `WorkerCost`, with times that can be added up by hand."""

    step_s: float = 0.1
    host_s: float = 0.0
    near_s: float = 0.02  # for a chunk of KV, within a node
    far_s: float = 0.05
    on_gpu: bool = False
    gpus_per_node: int = 8
    cache = CacheSpec((LayerCache("kv", 1, range(1), 125, "float32"),))  # 1,000 bytes a token
    shape = SimpleNamespace(spec=SimpleNamespace(max_positions=8192, draft=None, pooling=None))

    @property
    def hardware(self):
        return self

    def worker(self, tp, *_):
        return self

    def kv_tokens(self, settings, role):
        return settings.kv_tokens or 65536

    def step_seconds(self, query_lens, context_lens, sampled_rows):
        return self.step_s

    def draft_seconds(self, query_lens, context_lens, proposed):
        return 0.0

    def host_seconds(self, sequences):
        return self.host_s

    def transfer_seconds(self, tokens, same_node, group):
        return self.near_s if same_node else self.far_s
