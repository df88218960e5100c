"""The disk tier's files: one for each page, in a folder that any number of workers may share.

A file is a header and the page's bytes. The header has the format's version, the file's own name and a CRC-32
of the bytes, so a torn, moved or foreign file never passes for a page. A file's time is its last use, and the
oldest go first. Writers keep the total size in a ledger, under its lock. Only the files are ever trusted:
whenever the ledger is unreadable, or a worker has run out of files to evict, they are counted again.
"""

import errno
import fcntl
import hashlib
import heapq
import os
import re
import secrets
import stat
import struct
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cluster.errors import SetupError
from workers.kv_cache.tiers.layout import Entry

MAGIC, FORMAT_VERSION = b"BATON-KV", 1
HEADER = struct.Struct("<8sI32sI")  # the magic, the version, the name and the checksum
LEDGER = struct.Struct("<qq")  # the total, and its complement as a check
BLOCK_BYTES = 4096  # A file takes whole blocks.
PAGE_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{8}\.part)?")
ABANDONED_S = 600  # Nobody is still writing a partial file of this age.
EVICTION_CANDIDATES = 65_536
FULL_DISK_SHARE = 16  # A full disk evicts one part in this many, so that counting the files stays rare.
# A link or a pipe in place of a file must not lead elsewhere, or block.
SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK


def private_folder(root: Path) -> Path:
    """Makes the user's own folder under `root`, because KV reveals the prompts that it came from."""
    folder = root / f"baton-kv-{os.getuid()}"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if (found := folder.lstat()).st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise SetupError(
                f"--kv-disk: {folder} is not a folder of this user's; remove it, or name another"
            )
        folder.chmod(0o700)
    except OSError as error:
        raise SetupError(
            f"--kv-disk cannot use {root}: {error.strerror}; name a folder to write in"
        ) from None
    return folder


class PageFiles:
    """`scope` spells out all that decides a page's KV beside its key. Any thread may call any method."""

    def __init__(self, root: Path, scope: str, most_bytes: int) -> None:
        self._root, self._folder, self._most_bytes = root, private_folder(root), most_bytes
        self._scope = hashlib.sha256(f"{FORMAT_VERSION} {scope}".encode()).digest()
        self._counting = threading.Lock()
        self._counted = False
        self._oldest: list[tuple[int, str]] = []  # times and paths, the oldest last

    def identity(self) -> str:
        """The same for every worker that shares the folder, on whichever node. It only guides placement."""
        with suppress(OSError), self._ledger() as ledger:
            if len(os.pread(ledger, 8, LEDGER.size)) < 8:
                os.pwrite(ledger, secrets.token_bytes(8), LEDGER.size)
            return os.pread(ledger, 8, LEDGER.size).hex()
        return secrets.token_hex(8)

    def touch(self, entry: Entry) -> bool:
        """Marks a page as just used, and returns whether it is there."""
        try:
            os.utime(self._path(entry), follow_symlinks=False)
        except OSError:
            return False
        return True

    def read(self, entry: Entry, out: memoryview) -> bool:
        """A bad file is removed, so that the page can be written again."""
        path, header = self._path(entry), bytearray(HEADER.size)
        with suppress(OSError):
            with open(os.open(path, os.O_RDONLY | SAFELY), "rb", buffering=0) as file:  # noqa: PTH123
                size = os.readv(file.fileno(), [header, out])
            if size == HEADER.size + len(out) and header == _header(path, out):
                return True
        with suppress(OSError):
            path.unlink()
        return False

    def write(self, entry: Entry, page: memoryview) -> bool:
        """Returns whether the page is now there. Raises `OSError`, such as for a full disk."""
        if self.touch(entry):
            return True
        path, size = self._path(entry), HEADER.size + len(page)
        if _on_disk(size) > self._most_bytes:
            return False
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
        try:
            with open(self._create(partial, size), "wb") as file:  # noqa: PTH123
                file.writelines([_header(path, page), page])
            partial.rename(path)
        except OSError as error:
            partial.unlink(missing_ok=True)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._yield_to_full_disk(_on_disk(size))
            raise
        return True

    def _yield_to_full_disk(self, size: int) -> None:
        """The disk has less room than the limit, so old pages must make way all the same."""
        with self._ledger() as ledger:
            total = self._count()
            total = self._evict_to(max(0, total - max(size, total // FULL_DISK_SHARE)), total)
            os.pwrite(ledger, LEDGER.pack(total, ~total), 0)

    def _path(self, entry: Entry) -> Path:
        name = hashlib.sha256(self._scope + entry[0].to_bytes(2, "little") + entry[1]).hexdigest()
        return self._folder / name[:2] / name

    def _create(self, path: Path, size: int) -> int:
        """The file has its whole size before the lock is released, so that a count cannot miss any of it."""
        if not self._folder.is_dir():  # Somebody has emptied the cache.
            self._remake_folder()
        path.parent.mkdir(0o700, exist_ok=True)
        with self._ledger() as ledger:
            known = _read_total(ledger) if self._counted else None
            total = self._evict_to(self._most_bytes - _on_disk(size), known) + _on_disk(size)
            os.pwrite(ledger, LEDGER.pack(total, ~total), 0)
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                os.ftruncate(file, size)
            except OSError:
                os.close(file)
                raise
        return file

    def _remake_folder(self) -> None:
        try:
            private_folder(self._root)
        except SetupError as error:
            raise OSError(str(error)) from None

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        with self._counting:
            ledger = os.open(self._folder / "ledger", os.O_RDWR | os.O_CREAT | SAFELY, 0o600)
            try:
                fcntl.flock(ledger, fcntl.LOCK_EX)
                yield ledger
            finally:
                os.close(ledger)

    def _evict_to(self, most: int, total: int | None) -> int:
        """Returns the new total. With None, the files are counted first."""
        recounted = False
        while total is None or total > most:
            if total is None or not self._oldest:
                before, total = total, self._count()
                if recounted and total == before:
                    raise OSError(f"no file in {self._folder} can be removed to make room")
                recounted = True
                continue
            used_at, path = self._oldest.pop()
            with suppress(OSError):
                if (found := os.lstat(path)).st_mtime_ns == used_at:  # Otherwise it has been used since.
                    os.unlink(path)  # noqa: PTH108
                    total -= _on_disk(found.st_size)
        return total

    def _count(self) -> int:
        total, files = 0, []
        for shard in self._folder.glob("[0-9a-f][0-9a-f]/"):
            with os.scandir(shard) as entries:
                for each in (each for each in entries if PAGE_NAME.fullmatch(each.name)):
                    with suppress(FileNotFoundError):
                        found = each.stat(follow_symlinks=False)
                        total += _on_disk(found.st_size)
                        if not each.name.endswith(".part") or time.time() - found.st_mtime > ABANDONED_S:
                            files.append((found.st_mtime_ns, each.path))
        self._counted, self._oldest = True, heapq.nsmallest(EVICTION_CANDIDATES, files)[::-1]
        return total


def _header(path: Path, page: memoryview) -> bytes:
    return HEADER.pack(MAGIC, FORMAT_VERSION, bytes.fromhex(path.name), zlib.crc32(page))


def _read_total(ledger: int) -> int | None:
    total, check = LEDGER.unpack(os.pread(ledger, LEDGER.size, 0).ljust(LEDGER.size, b"\0"))
    return total if total >= 0 and check == ~total else None


def _on_disk(size: int) -> int:
    return size + -size % BLOCK_BYTES
