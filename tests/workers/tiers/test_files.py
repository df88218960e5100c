import errno
import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cluster.errors import SetupError
from cluster.model.checkpoint import weights_identity
from workers.kv_cache.tiers import files
from workers.kv_cache.tiers.files import PageFiles

PAGE_BYTES, FILE_BYTES = 8000, 8192


def entry(number):
    return 0, number.to_bytes(32)


def page(number):
    return memoryview(number.to_bytes(8) * (PAGE_BYTES // 8))


def holds(store, number):
    out = memoryview(bytearray(PAGE_BYTES))
    return store.read(entry(number), out) and out == page(number)


def page_files(root):
    return list(root.glob("*/??/*"))


def test_a_page_is_found_only_in_its_own_scope_and_format(tmp_path, monkeypatch):
    assert PageFiles(tmp_path, "weights a", 1 << 20).write(entry(1), page(1))
    assert holds(PageFiles(tmp_path, "weights a", 1 << 20), 1)
    assert not holds(PageFiles(tmp_path, "weights b", 1 << 20), 1)
    monkeypatch.setattr(files, "FORMAT_VERSION", 2)
    assert not holds(PageFiles(tmp_path, "weights a", 1 << 20), 1)


def test_a_change_of_weights_that_the_samples_miss_still_changes_the_scope(tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(bytes(1 << 22))
    os.utime(weights, (1, 1))
    before = weights_identity(tmp_path)
    weights.write_bytes(bytes(5000) + b"x" + bytes((1 << 22) - 5001))
    assert weights_identity(tmp_path) != before


def test_only_the_user_can_read_anything(tmp_path):
    before = os.umask(0)
    try:
        PageFiles(tmp_path / "cache", "", 1 << 20).write(entry(1), page(1))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in tmp_path.rglob("*")} == {0}


def test_the_least_recently_used_go_first(tmp_path):
    store = PageFiles(tmp_path, "", 4 * FILE_BYTES)
    for number in range(4):
        store.write(entry(number), page(number))
        os.utime(store._path(entry(number)), (number, number))
    store.write(entry(4), page(4))
    store.touch(entry(1))
    store.write(entry(5), page(5))
    assert [number for number in range(6) if holds(store, number)] == [1, 3, 4, 5]


def test_workers_that_share_a_folder_keep_to_its_size_and_spare_other_files(tmp_path):
    stores = [PageFiles(tmp_path, "", 40 * FILE_BYTES) for _ in range(4)]
    assert len({store.identity() for store in stores}) == 1
    stores[0].write(entry(0), page(0))
    (notes := page_files(tmp_path)[0].with_name("notes.txt")).write_text("mine")

    def fill(number):
        for each in range(200 * number, 200 * number + 200):
            stores[number].write(entry(each), page(each))
            if each % 70 == 0:
                (next(tmp_path.iterdir()) / "ledger").write_bytes(b"junk" * 5)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(4)))
    assert notes.read_text() == "mine"
    assert 30 <= len(page_files(tmp_path)) - 1 <= 40


def test_a_pipe_or_a_link_in_place_of_a_page_is_a_miss(tmp_path):
    store = PageFiles(tmp_path, "", 1 << 20)
    for number in (1, 2):
        store.write(entry(number), page(number))
    store._path(entry(1)).unlink()
    os.mkfifo(store._path(entry(1)))
    store._path(entry(2)).symlink_to(store._path(entry(2)).rename(tmp_path / "elsewhere"))
    assert not holds(store, 1) and not holds(store, 2)
    assert (tmp_path / "elsewhere").exists()


def test_a_disk_with_no_room_leaves_no_file_and_works_again_later(tmp_path):
    store, limits = PageFiles(tmp_path, "", 1 << 20), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            store.write(entry(1), page(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG and not page_files(tmp_path)
    assert store.write(entry(1), page(1)) and holds(store, 1)


def test_on_a_disk_that_fills_before_the_limit_new_pages_replace_old_ones(tmp_path, monkeypatch):
    def resize(file, size, real=os.ftruncate):
        if len(page_files(tmp_path)) > 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(file, size)

    monkeypatch.setattr(os, "ftruncate", resize)
    store = PageFiles(tmp_path, "", 1 << 30)
    for number in range(100):
        with suppress(OSError):
            store.write(entry(number), page(number))
    assert sum(holds(store, number) for number in range(50, 100)) >= 15


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--kv-disk cannot use .*file"):
        PageFiles(tmp_path / "file", "", 1 << 20)
    (tmp_path / f"baton-kv-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="not a folder of this user's"):
        PageFiles(tmp_path, "", 1 << 20)
