"""The public figures of the GPUs that `baton fit`, `baton simulate` and `baton plan` know by name."""

from dataclasses import dataclass

from cluster.errors import SetupError
from cluster.model.memory import GIB


@dataclass(frozen=True, slots=True)
class Card:
    """One device. Rates are the maker's peaks without sparsity, and a link's rate is for one direction."""

    name: str
    memory_gib: float  # roughly what CUDA can address, which is less than the card's name says
    memory_gb_per_s: float
    tflops_32: float
    tflops_16: float
    tflops_fp8: float  # 0 if the card has no FP8 products
    tops_int8: float
    link_gb_per_s: float  # to another GPU of the node, over NVLink or PCIe
    network_gb_per_s: float  # one GPU's part of the network that such a node usually has

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * GIB)

    def flops(self, product: str) -> float:
        """The peak rate of one type of product. An 8-bit type that the card lacks is widened to 16 bits."""
        rates = {"float32": self.tflops_32, "fp8": self.tflops_fp8, "int8": self.tops_int8}
        return 1e12 * (rates.get(product) or self.tflops_16)


# The smallest comes first. a100, h100 and h200 are the SXM cards.
CARDS = {
    card.name: card
    for card in (
        Card("t4", 14.5, 320, 8.1, 65, 0, 130, 16, 3),
        Card("l4", 21.9, 300, 30, 121, 242, 242, 32, 3),
        Card("a10g", 21.9, 600, 35, 70, 0, 140, 32, 3),
        Card("rtx4090", 23.5, 1008, 83, 165, 330, 661, 32, 3),
        Card("a100-40gb", 39.3, 1555, 19.5, 312, 0, 624, 300, 25),
        Card("l40s", 44.3, 864, 92, 362, 733, 733, 32, 6),
        Card("a100", 79.1, 2039, 19.5, 312, 0, 624, 300, 25),
        Card("h100", 79.1, 3350, 67, 989, 1979, 1979, 450, 50),
        Card("h200", 139.7, 4800, 67, 989, 1979, 1979, 450, 50),
        Card("b200", 178.3, 7700, 75, 2250, 4500, 4500, 900, 50),
    )
}


def card_named(name: str) -> Card:
    if name.lower() not in CARDS:
        raise SetupError(f"--gpu {name!r} is not a known card; choose from {', '.join(CARDS)}")
    return CARDS[name.lower()]
