"""Runs a GPU rank's own start-up and steps on a CPU, against a card that only keeps an account of memory.

Triton's kernels are recorded and not run, so the tokens mean nothing. Graphs run uncaptured.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import Mock, patch
from weakref import WeakKeyDictionary

import torch

from cluster.model.memory import CUDA_CONTEXT_BYTES, GIB
from tests.support.launches import triton_recorded
from tests.support.runner_driver import options
from workers.runner import forward_pass, model_runner
from workers.runner.graphs import StepGraphs


class GpuRunner(model_runner.ModelRunner):
    """Takes a GPU's path on any device."""

    on_gpu = property(lambda self: True, lambda self, value: None)


@dataclass
class FakeCard:
    """A pool and its graphs hold their memory for as long as something refers to them."""

    total: int = 2 * GIB
    others: int = 0  # what other programs hold
    context: int = CUDA_CONTEXT_BYTES
    step_peak: int = 0  # weights, staging and activations together
    graphs: list[int] = field(default_factory=lambda: [0])  # what each capture takes; the last one repeats
    _held: WeakKeyDictionary = field(default_factory=WeakKeyDictionary)

    @property
    def reserved(self):
        return self.step_peak + sum(self._held.values())

    @property
    def free(self):
        return self.total - self.others - self.context - self.reserved

    @property
    def holds_graphs(self):
        return any(isinstance(each, StepGraphs) for each in self._held)

    def runner(self, spec, group=None, **settings):
        from workers.kernels.cuda import CudaKernels

        settings = {"device": torch.device("cpu", 0), "dtype": "bfloat16"} | settings
        return GpuRunner(options(None, **settings), group, random_spec=spec, kernels=CudaKernels())

    @contextmanager
    def installed(self):
        def charged(build, size_of):
            def build_and_charge(*arguments):
                built = build(*arguments)
                self._held[built] = size_of(built)
                if self.free < 0:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                return built

            return build_and_charge

        def next_capture(_):
            return self.graphs.pop(0) if len(self.graphs) > 1 else self.graphs[0]

        replacements = [
            *((torch.cuda, name, Mock()) for name in ("set_device", "synchronize", "empty_cache", "Event")),
            (torch.cuda, "mem_get_info", lambda device: (self.free, self.total)),
            (torch.cuda, "memory_reserved", lambda device: self.reserved),
            (model_runner, "reserve_pinned_memory", Mock()),
            (model_runner, "KvCache", charged(model_runner.KvCache, lambda cache: cache.tensors[0].nbytes)),
            (forward_pass, "StepGraphs", charged(StepGraphs, next_capture)),
        ]
        with ExitStack() as stack, triton_recorded(run=False):
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            yield self
