"""A script that compiles grammars, one JSON string a line, and answers each with its fault, or with "".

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

STACK_BYTES = 2 * 2**20  # A quarter of a worker's, so that what fits here is sure to fit there.


def fault_of(grammar: str, tokenizer: LLTokenizer) -> str:
    # This vocabulary has only bytes, so one of its ids stands for each of the model's.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    # The rest quotes the grammar, and the position is in text that the client never saw.
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])


def main(cpu_seconds: float) -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        # It counts CPU time, so a busy machine is no fault.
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
