"""Test-compiling each new grammar before any worker gets it.

Compiling a client's schema can take any time and memory, and cannot be interrupted in a thread. So one child
process, started on first use, compiles the grammars in turn, and is replaced if one of them kills it.
"""

import hashlib
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import orjson

from cluster.errors import InvalidRequest, Unavailable
from router.inputs.tokenizer_pool import BoundedExecutor

MAX_GRAMMAR_CHARS = 512 * 1024
COMPILE_CPU_S = 0.5
MAX_WAITING = 256
MAX_CACHED = 4096
MAX_REASON_CHARS = 300
# These signals mean that the grammar used up the compiler's time, stack or memory.
_TOO_COMPLEX = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)


class GrammarChecker:
    def __init__(self) -> None:
        self._executor = BoundedExecutor(1, MAX_WAITING, "schemas waiting to be compiled")
        self._faults: dict[bytes, str] = {}  # by digest, oldest first; written only by the executor
        self._child: _CompilerProcess | None = None

    async def check(self, grammar: str, field: str) -> None:
        if len(grammar) > MAX_GRAMMAR_CHARS:
            raise InvalidRequest(f"{field} makes a grammar of over {MAX_GRAMMAR_CHARS} characters", field)
        digest = hashlib.sha256(grammar.encode()).digest()
        if (fault := self._faults.get(digest)) is None:
            fault = await self._executor.run(1, lambda: self._try(digest, grammar))
        if fault:
            raise InvalidRequest(f"{field} cannot be enforced: {fault}", field)

    def _try(self, digest: bytes, grammar: str) -> str:
        if digest not in self._faults:
            if len(self._faults) == MAX_CACHED:
                del self._faults[next(iter(self._faults))]
            if self._child is None or not self._child.is_alive():
                self._child = _CompilerProcess()
            self._faults[digest] = self._child.fault_of(grammar)[:MAX_REASON_CHARS]
        return self._faults[digest]


class _CompilerProcess:
    """The child process that runs `compiler.py`. It exits when stdin closes, and so with the router."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("compiler.py")), str(COMPILE_CPU_S)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        weakref.finalize(self, self._process.__exit__, None, None, None)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fault_of(self, grammar: str) -> str:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # The exit status, checked below, gives the cause.
            self._process.stdin.write(orjson.dumps(grammar) + b"\n")
            self._process.stdin.flush()
        if line := self._process.stdout.readline():
            return orjson.loads(line)
        if -(status := self._process.wait()) not in _TOO_COMPLEX:
            raise Unavailable(f"the schema compiler was ended with status {status}; try again")
        return f"it is too complex: compiling may take {COMPILE_CPU_S} s, and a bounded depth of $ref"
