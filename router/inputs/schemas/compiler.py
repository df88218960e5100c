"""A script that compiles grammars. It reads one JSON string a line, and prints its error, or "".

A grammar that takes too long, or overflows the compiler's stack, ends this process and nothing else.
"""

import json
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

STACK_BYTES = 2 * 2**20  # A worker has four times this stack, so what compiles here compiles there.


def fault_of(grammar: str, tokenizer: LLTokenizer) -> str:
    # The byte vocabulary lacks the model's token ids, so replace each with an id that it has.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    # Keep the first line without its position. The rest refers to the grammar, which the client never saw.
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])


def main(cpu_seconds: float) -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        # This timer counts CPU time, so a busy machine does not fail a grammar.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        fault = fault_of(json.loads(line), tokenizer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the router, which finishes its requests.
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(main, float(sys.argv[1])).result()
