"""Test-compiling each new grammar before any worker gets it.

Compiling a client's schema can take any time and memory, and cannot be interrupted in a thread. So one child
process, started on first use, does the jobs of `compiler.py` in turn, and is replaced if one kills it.
"""

import hashlib
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from cluster.errors import Unavailable
from router.inputs.tokenizer_pool import BoundedExecutor

COMPILE_CPU_S = 0.5
PRUNE_CPU_S = 2.0  # Finding a keyword takes several compilations.
MAX_WAITING = 256
MAX_CACHED = 4096
MAX_CACHED_BYTES = 32 * 2**20
TOO_COMPLEX = f"it is too complex: compiling may take {COMPILE_CPU_S} s, and a bounded depth of $ref"
# These signals mean that the grammar used up the compiler's time, stack or memory.
_EXHAUSTED = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)


class GrammarChecker:
    def __init__(self) -> None:
        self._executor = BoundedExecutor(1, MAX_WAITING, "schemas waiting to be compiled")
        self._results: dict[bytes, bytes] = {}  # by digest, oldest first; written only by the executor
        self._cached_bytes = 0
        self._child: _CompilerProcess | None = None

    async def fault_of(self, grammar: str) -> str:
        """Returns "" if the grammar compiles."""
        fault = await self._run("fault_of", grammar, COMPILE_CPU_S)
        return TOO_COMPLEX if fault is None else fault

    async def lark_of(self, gbnf: str) -> dict[str, str]:
        """Converts a grammar. The result has either `lark` or `fault`."""
        return await self._run("lark_of", gbnf, COMPILE_CPU_S) or {"fault": TOO_COMPLEX}

    async def prune(self, schemas: list[tuple[dict, dict]]) -> list[dict[str, Any]] | None:
        """See `compiler.prune`. Returns None if the schemas are too complex."""
        return await self._run("prune", schemas, PRUNE_CPU_S)

    async def _run(self, job: str, argument: object, cpu_seconds: float) -> Any:  # noqa: ANN401
        line = orjson.dumps([job, argument, cpu_seconds])
        digest = hashlib.sha256(line).digest()
        if (result := self._results.get(digest)) is None:
            result = await self._executor.run(1, lambda: self._ask_child(digest, line))
        return orjson.loads(result)

    def _ask_child(self, digest: bytes, line: bytes) -> bytes:
        if digest not in self._results:
            while len(self._results) >= MAX_CACHED or self._cached_bytes > MAX_CACHED_BYTES:
                self._cached_bytes -= len(self._results.pop(next(iter(self._results))))
            if self._child is None or not self._child.is_alive():
                self._child = _CompilerProcess()
            self._results[digest] = self._child.ask(line)
            self._cached_bytes += len(self._results[digest])
        return self._results[digest]


class _CompilerProcess:
    """The child process that runs `compiler.py`. It exits when stdin closes, and so with the router."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("compiler.py"))]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        weakref.finalize(self, self._process.__exit__, None, None, None)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, line: bytes) -> bytes:
        """Returns the job's result as JSON, which is null if the job was too much for the process."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # The exit status, checked below, gives the cause.
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()
        if result := self._process.stdout.readline():
            return result
        if -(status := self._process.wait()) not in _EXHAUSTED:
            raise Unavailable(f"the schema compiler was ended with status {status}; try again")
        return b"null"
