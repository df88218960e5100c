"""A kind of device, with the constants that say how near an engine comes to its peaks."""

from dataclasses import dataclass
from typing import Self

from cluster.errors import SetupError
from loadgen.simulation.cost.cards import Card, card_named


@dataclass(frozen=True, slots=True, kw_only=True)
class Constants:
    """A share is the part of the card's peak that a kind of work reaches."""

    memory_share: float = 0.8  # when a step reads weights
    compute_share: float = 0.7  # when it multiplies by them
    kv_share: float = 0.8  # when attention reads KV
    attention_share: float = 0.5  # when attention multiplies
    link_share: float = 0.6
    layer_s: float = 30e-6  # to start the kernels of one layer
    expert_layer_s: float = 30e-6  # to route tokens in one layer of experts
    all_reduce_s: float = 8e-6
    logit_s: float = 2e-11  # to sample, for each logit
    host_step_s: float = 500e-6
    host_sequence_s: float = 10e-6
    transfer_s: float = 300e-6  # to start one chunk of a KV transfer


@dataclass(frozen=True, slots=True)
class Hardware:
    card: Card
    constants: Constants = Constants()
    gpus_per_node: int = 8
    on_gpu: bool = True

    def __post_init__(self) -> None:
        if self.gpus_per_node < 1:
            raise SetupError(f"--gpus-per-node must be at least 1, not {self.gpus_per_node}")

    @classmethod
    def named(cls, gpu: str, gpus_per_node: int = 8) -> Self:
        return cls(card_named(gpu), gpus_per_node=gpus_per_node)

    @property
    def name(self) -> str:
        return self.card.name
