"""Trying each new grammar before any worker gets it.

Compiling a client's schema can take any time and memory, and cannot be interrupted in a thread. So one child
process, started at first need, compiles them in turn, and is replaced if a grammar ends it.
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
REMEMBERED = 4096
MAX_REASON_CHARS = 300
_OWN_FAULTS = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)  # out of time, stack or memory


class GrammarChecker:
    def __init__(self) -> None:
        self._executor = BoundedExecutor(1, MAX_WAITING, "schemas waiting to be compiled")
        self._faults: dict[bytes, str] = {}  # by digest, oldest first; only the lane's thread changes it
        self._child: _Child | None = None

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
            if len(self._faults) == REMEMBERED:
                del self._faults[next(iter(self._faults))]
            if self._child is None or not self._child.is_alive():
                self._child = _Child()
            self._faults[digest] = self._child.fault_of(grammar)[:MAX_REASON_CHARS]
        return self._faults[digest]


class _Child:
    """It leaves when its input closes, so it never outlives the router."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("compiler.py")), str(COMPILE_CPU_S)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        weakref.finalize(self, self._process.__exit__, None, None, None)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fault_of(self, grammar: str) -> str:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # Its status, below, says more.
            self._process.stdin.write(orjson.dumps(grammar) + b"\n")
            self._process.stdin.flush()
        if line := self._process.stdout.readline():
            return orjson.loads(line)
        if -(status := self._process.wait()) not in _OWN_FAULTS:
            raise Unavailable(f"the schema compiler was ended with status {status}; try again")
        return f"it is too complex: compiling may take {COMPILE_CPU_S} s, and a bounded depth of $ref"
