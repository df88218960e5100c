"""A request's sampling fields in the workers' terms, with the model's defaults for those that it left out."""

import hashlib
import secrets

from cluster.model.generation import SamplingDefaults
from cluster.requests import LogitsProcessing, Sampling
from router.inputs.request import GenerationRequest


def sampling_for_each_choice(
    request: GenerationRequest, defaults: SamplingDefaults, vocab_size: int
) -> list[Sampling]:
    """Seeds do not depend on the prompt's index, so a prompt samples the same in a list as alone."""
    seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
    top_k = defaults.top_k if request.top_k is None else request.top_k
    top_p = defaults.top_p if request.top_p is None else request.top_p
    if top_p == 0:  # Only the likeliest token is left.
        top_k, top_p = 1, 1.0
    return [
        Sampling(
            temperature=defaults.temperature if request.temperature is None else request.temperature,
            top_k=top_k if 0 < top_k < vocab_size else 0,
            top_p=top_p,
            min_p=defaults.min_p if request.min_p is None else request.min_p,
            seed=_derived_seed(seed, answer) if answer else seed,
        )
        for answer in range(request.n)
    ]


def logits_processing_for(
    request: GenerationRequest, defaults: SamplingDefaults, grammar: str
) -> LogitsProcessing | None:
    asked = request.repetition_penalty
    repetition = defaults.repetition_penalty if asked is None else asked
    penalised = repetition != 1 or request.presence_penalty or request.frequency_penalty
    if not (penalised or request.logit_bias or request.min_tokens or grammar):
        return None
    return LogitsProcessing(
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=repetition,
        logit_bias=dict(request.logit_bias),
        min_tokens=request.min_tokens,
        grammar=grammar,
    )


def _derived_seed(seed: int, answer: int) -> int:
    """Hashes the two, because `seed + answer` would repeat answers across consecutive seeds."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, answer), digest_size=8).digest())
