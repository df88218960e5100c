"""A process that runs Triton kernels: on a GPU if there is one, else in Triton's interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache


def run_with_triton(function, *arguments):
    """Triton reads its mode while it is imported, so all tests' kernels share a process of their own."""
    return _process().submit(function, *arguments).result()


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_triton)


def prepare_triton():
    """Call this before anything imports Triton."""
    import torch

    from loadgen.bench.engine.part import choose_triton_mode

    choose_triton_mode()
    if not torch.cuda.is_available():
        _skip_needless_work()


def _skip_needless_work():
    """Halves the interpreter's time, and changes no result."""
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It replaces all of Triton's builtins again whenever a kernel calls a function. Once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
