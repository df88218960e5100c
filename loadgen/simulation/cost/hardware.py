"""A kind of device, with the constants that say how near an engine comes to its peaks."""

from dataclasses import dataclass
from typing import Self

from cluster.errors import SetupError
from loadgen.simulation.cost.cards import Card, card_named


@dataclass(frozen=True, slots=True, kw_only=True)
class Constants:
    """A share is the part of the card's peak that a kind of work reaches."""

    # `python -m loadgen.simulation.cost.fit` printed these. That module names the public measurements.
    memory_share: float = 0.78  # when a step reads weights
    compute_share: float = 0.722  # when it multiplies by them
    kv_share: float = 0.671  # when attention reads KV
    attention_share: float = 0.412  # when attention multiplies
    link_share: float = 0.482
    layer_s: float = 46.5e-6  # to start the kernels of one layer
    expert_layer_s: float = 20.5e-6  # to route tokens in one layer of experts
    all_reduce_s: float = 4.72e-6  # for each doubling of the ranks
    logit_s: float = 2.39e-11  # to sample, for each logit

    # Those measurements say nothing about the rest, which are assumptions until a calibration replaces them.
    overlap: float = (
        2.0  # how well reading weights hides multiplying: 1 is not at all, and infinity is wholly
    )
    host_step_s: float = 500e-6
    host_sequence_s: float = 10e-6
    transfer_s: float = 300e-6  # to start one chunk of a KV transfer


@dataclass(frozen=True, slots=True)
class Hardware:
    card: Card
    constants: Constants = Constants()
    gpus_per_node: int = 8
    on_gpu: bool = True
    auto_dtype: str = "bfloat16"
    slowdown: float = 1.0  # of every step, because other processes share a CPU's cores

    def __post_init__(self) -> None:
        if self.gpus_per_node < 1:
            raise SetupError(f"--gpus-per-node must be at least 1, not {self.gpus_per_node}")

    @classmethod
    def named(cls, gpu: str, gpus_per_node: int = 8) -> Self:
        return cls(card_named(gpu), gpus_per_node=gpus_per_node)

    @property
    def name(self) -> str:
        return self.card.name
