import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import save_file

from workers.layers import read_ahead
from workers.layers.read_ahead import ReadAhead
from workers.layers.weights import Checkpoint, WeightSlice

TENSOR_BYTES = 1 << 20
LAYERS = [f"model.layers.{n}.mlp.weight" for n in range(12)]
NAMES = ["model.embed_tokens.weight", "lm_head.weight", *LAYERS, "model.norm.weight"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Every byte of a tensor is its place in `NAMES`. It is four blocks, and the window three tensors."""
    monkeypatch.setattr(read_ahead, "BLOCK_BYTES", TENSOR_BYTES // 4)
    monkeypatch.setattr(read_ahead, "WINDOW_BYTES", 3 * TENSOR_BYTES)
    paths = [tmp_path / f"model-{n}.safetensors" for n in range(2)]
    for n, path in enumerate(paths):
        tensors = {name: np.full(TENSOR_BYTES, NAMES.index(name), np.uint8) for name in NAMES[n::2]}
        save_file(tensors, path, metadata={"format": "pt"})
    return paths


def load(files):
    ahead = ReadAhead(files)
    for name in NAMES:
        ahead.wait_for(name)


def reader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("read-ahead")}


def test_each_block_is_read_once_and_no_further_ahead_than_the_window(files, monkeypatch):
    read = []
    monkeypatch.setattr(read_ahead, "THREADS", 1)  # The blocks are then read in order.
    monkeypatch.setattr(
        read_ahead, "_cache", lambda path, at: read.append(path.read_bytes()[at.start : at.stop])
    )
    ahead = ReadAhead(files)
    for place, name in enumerate(NAMES):
        ahead.wait_for(name)
        ahead.wait_for(name)
        ahead._pool.submit(int).result() if place + 4 < len(NAMES) else ahead._pool.shutdown()
        expected = range(min(place + 4, len(NAMES)))
        assert b"".join(read) == b"".join(bytes([each]) * TENSOR_BYTES for each in expected)


def test_blocks_are_read_side_by_side_and_the_threads_end(files, monkeypatch):
    together, before = threading.Barrier(4, timeout=30), reader_threads()
    monkeypatch.setattr(read_ahead, "_cache", lambda *_: together.wait())
    ahead = ReadAhead(files)
    for name in NAMES:
        ahead.wait_for(name)
    assert not together.broken
    for thread in reader_threads() - before:
        thread.join(30)
    assert reader_threads() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="evicts files from Linux's page cache")
def test_four_ranks_take_the_checkpoint_from_the_disk_once(files):
    def disk_bytes_of(action):
        before = psutil.Process().io_counters().read_bytes
        action()
        return psutil.Process().io_counters().read_bytes - before

    def evict():
        for path in files:
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read_all():
        return [path.read_bytes() for path in files]

    size = len(NAMES) * TENSOR_BYTES
    evict()
    if disk_bytes_of(read_all) < size:
        pytest.skip("the temporary folder is not on a disk")
    evict()
    with ThreadPoolExecutor(4) as ranks:
        assert disk_bytes_of(lambda: list(ranks.map(load, [files] * 4))) == pytest.approx(size, rel=0.1)
    assert disk_bytes_of(read_all) < 0.1 * size


def test_progress_is_logged_only_when_loading_is_slow(files, monkeypatch, caplog):
    caplog.set_level(logging.INFO, read_ahead.__name__)
    monkeypatch.setattr(read_ahead, "PROGRESS_S", 3600)
    load(files)
    assert caplog.records == []
    monkeypatch.setattr(read_ahead, "PROGRESS_S", 0)
    load(files)
    shares = [record.args[0] / record.args[1] for record in caplog.records]
    assert shares == pytest.approx([(n + 1) / len(NAMES) for n in range(len(NAMES))])


def test_a_file_that_shrinks_or_goes_is_left_for_the_loader_to_report(files):
    ahead = ReadAhead(files)
    os.truncate(files[0], TENSOR_BYTES)
    files[1].unlink()
    for name in NAMES:
        ahead.wait_for(name)
    assert [read.exception() for reads in ahead._reads.values() for read in reads] == [None] * 4 * len(NAMES)


def test_a_checkpoint_reads_ahead_of_the_tensor_that_is_asked_for(files, monkeypatch):
    read, next_tensor_read = [], threading.Event()

    def cache(path, offsets):
        read.append(path.read_bytes()[offsets.start])
        if read[-1] == 1:
            next_tensor_read.set()

    monkeypatch.setattr(read_ahead, "_cache", cache)
    checkpoint = Checkpoint(files[0].parent)
    assert read == []
    checkpoint.fill(torch.empty(4, dtype=torch.uint8), WeightSlice(NAMES[0], (TENSOR_BYTES,), range(4)))
    assert read.count(0) == 4
    assert next_tensor_read.wait(30)
