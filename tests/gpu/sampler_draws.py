"""The fused sampler and the reference, on the same random draws."""

import torch

from tests.support.traffic import draws_of, random_submit, sequence_of
from workers.sampling.host import HostSampler


def sample(sampler, logits, draws):
    out = torch.zeros(len(draws), dtype=torch.int32, device=logits.device)
    assert sampler.sample(logits, draws, out) == {}
    return out.tolist()


def differing_draws(rows, vocab_size, dtype, device, steps, longest=40):
    """Runs sequences for some steps, and returns a (step, row) for each token that the two disagree on."""
    from workers.sampling.fused import FusedSampler

    submits = [random_submit(vocab_size + row, vocab_size, longest) for row in range(rows)]
    fused, host = ([sequence_of(submit, vocab_size) for submit in submits] for _ in range(2))
    sampler, generator, differing = (
        FusedSampler(rows, vocab_size, device),
        torch.Generator().manual_seed(0),
        [],
    )
    spreads = torch.tensor([3, 0.05, 1, 8, 3]).repeat(rows)[:rows, None]  # A flat row has a huge nucleus.
    for step in range(steps):
        # The rows are strided, as those gathered from several ranks are.
        padded = spreads * torch.randn(rows, vocab_size + 16, generator=generator)
        for row, sequence in enumerate(host):  # Tokens that are penalised must be worth drawing.
            padded[row, sequence.tokens] += 3 * spreads[row]
        logits = padded.to(device, dtype)[:, :vocab_size]
        drawn = sample(sampler, logits, draws_of(fused))
        expected = sample(HostSampler(), logits.cpu(), draws_of(host))
        differing += [(step, row) for row in range(rows) if drawn[row] != expected[row]]
        for sequence, token in zip(fused + host, 2 * drawn, strict=True):
            sequence.tokens.append(token)
    return differing
