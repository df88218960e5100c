"""Just enough of a scheduler to drive a runner, alone or as a group of threads over real gloo."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist

from cluster.requests import Sampling
from workers.process.groups import join_group
from workers.runner.batch import ForwardBatch
from workers.runner.model_runner import ModelRunner
from workers.runner.options import RunnerOptions
from workers.sampling.draw import Draw

CPU = torch.device("cpu")
PAGE_SIZE = 16
PAGES_EACH = 8
SEQUENCES = 8


def options(folder, **overrides):
    settings = {
        "folder": folder,
        "device": CPU,
        "dtype": "float32",
        "page_size": PAGE_SIZE,
        "max_model_len": PAGES_EACH * PAGE_SIZE,
        "max_batch_size": SEQUENCES,
        "max_step_tokens": 256,
        "kv_tokens": (1 + SEQUENCES * PAGES_EACH) * PAGE_SIZE,
        "staging_tokens": 0,
        "channel_count": 0,
        "sharers": 1,
    }
    return RunnerOptions(**settings | overrides)


class _OneTableRunner(ModelRunner):
    """Its sparse pools are as large as the full pool, so that one page table serves them all."""

    def _sparse_pages(self, pages):
        return [pages] * len(self._pools.cache.retentions)


def poisoned_runner(folder, group=None, **overrides):
    runner = _OneTableRunner(options(folder, **overrides), group)
    for tensor in runner.cache.tensors:
        tensor.fill_(float("nan"))
    return runner


def random_prompts(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 259, length).tolist() for length in lengths]


def pages_of(sequence):
    """Interleaved with other sequences' pages, in falling order, and never page 0."""
    return 1 + sequence + SEQUENCES * np.arange(PAGES_EACH, dtype=np.int32)[::-1]


def slots_of(sequence, positions):
    positions = np.asarray(positions, np.int32)
    return pages_of(sequence)[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


def make_batch(chunks, sample_rows=None):
    """From `(sequence, first position, token ids)`. Samples each chunk's last token unless told otherwise."""
    positions = [np.arange(start, start + len(ids), dtype=np.int32) for _, start, ids in chunks]
    starts = np.cumsum([0, *map(len, positions)], dtype=np.int32)
    context_lens = np.array([run[-1] + 1 for run in positions], np.int32)
    page_counts = -(-context_lens // PAGE_SIZE)
    table = np.zeros((len(chunks), page_counts.max()), np.int32)
    for row, (chunk, count) in enumerate(zip(chunks, page_counts, strict=True)):
        table[row, :count] = pages_of(chunk[0])[:count]
    slots = np.concatenate([slots_of(chunk[0], run) for chunk, run in zip(chunks, positions, strict=True)])
    return ForwardBatch(
        token_ids=np.array([token for _, _, ids in chunks for token in ids], np.int32),
        positions=np.concatenate(positions),
        slots=slots,
        sparse_slots=slots[None],
        sparse_tables=table[None],
        query_starts=starts,
        context_lens=context_lens,
        page_table=table,
        sample_rows=starts[1:] - 1 if sample_rows is None else np.array(sample_rows, np.int32),
    )


def generate(runner, prompts, count, *, chunk=13, computed=0, samplings=None):
    """Prefills in chunks beside running decodes, and reads no token until every step has been launched."""
    samplings = samplings or [Sampling()] * len(prompts)
    done, unread, steps = [computed] * len(prompts), [list(p[computed:]) for p in prompts], []
    while any(unread):
        chunks = [(s, done[s], ids[:chunk]) for s, ids in enumerate(unread) if ids]
        chunks.sort(key=lambda entry: len(entry[2]) > 1)
        rows, sampled, end = [], [], 0
        for s, _, ids in chunks:
            end, done[s], unread[s] = end + len(ids), done[s] + len(ids), unread[s][chunk:]
            if not unread[s]:
                unread[s] = [-1 - len(rows)] if done[s] < len(prompts[s]) + count - 1 else []
                rows.append(end - 1)
                sampled.append(s)
        draws = [Draw(samplings[s], done[s]) for s in sampled] if runner.shard.rank == 0 else ()
        steps.append((sampled, runner.launch(make_batch(chunks, rows), draws)))
    outputs = [[] for _ in prompts]
    for sampled, pending in steps if runner.shard.rank == 0 else []:
        for s, tokens in zip(sampled, pending.result().token_ids, strict=True):
            outputs[s] += tokens
    return outputs


def on_ranks(size, work):
    """Each rank's `work(group)`."""
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        groups = list(pool.map(lambda rank: join_group(store, rank, size, CPU, "127.0.0.1", 30), range(size)))
        return list(pool.map(work, groups))
