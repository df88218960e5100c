"""Recording the torch operators and Triton kernels that a thread launches."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves


class Launches(TorchDispatchMode):
    """`seen` has an entry for each launch. Two entries are equal if they need the same binary."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
        if tensors and not operator.is_view and "empty" not in str(operator):
            self.seen.append((str(operator), *dict.fromkeys((t.device.type, t.dtype) for t in tensors)))
        return operator(*arguments, **options or {})


@contextmanager
def triton_recorded(*, run):
    """Adds Triton's launches to the thread's `Launches`. Unless `run`, nothing is compiled or computed."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    backend, launcher = make_backend(GPUTarget("cuda", 90, 32)), JITFunction.__getitem__

    @cache
    def binder(signature, parameters):
        return create_function_from_signature(signature, parameters, backend)

    def recording_launcher(kernel, grid):
        def launch(*arguments, **options):
            if mode := _get_current_dispatch_mode():
                _, specialization, tuning = binder(kernel.signature, tuple(kernel.params))(
                    *arguments, **options
                )
                mode.seen.append((kernel.__name__, str(specialization), str(tuning)))
            if run:
                launcher(kernel, grid)(*arguments, **options)

        return launch

    with patch.object(JITFunction, "__getitem__", recording_launcher):
        yield
