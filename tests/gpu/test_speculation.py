"""Speculation on the Triton kernels, in CUDA graphs, with steps that overlap."""

import pytest

from protos.worker_pb2 import Submit
from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.test_graphs import host_syncs_forbidden
from tests.support.checkpoints import tiny_checkpoint
from tests.support.eagle3 import tiny_head
from tests.support.proposers import Three, knowing
from tests.support.runner_driver import options
from tests.support.traffic import serve
from workers.kernels.cuda import CudaKernels
from workers.runner import warm_up
from workers.runner.model_runner import ModelRunner

pytestmark = pytest.mark.gpu

COUNT = 40 if ON_GPU else 7
SAMPLED = Submit(
    attempt_id=1, token_ids=range(12), max_tokens=COUNT, sampling={"temperature": 1, "top_p": 0.9, "seed": 7}
)
PENALISED = Submit(
    attempt_id=2,
    token_ids=[5, 6],
    answer_start=2,
    max_tokens=COUNT,
    logits_processing={"repetition_penalty": 1.3, "frequency_penalty": -2},
)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("target"), num_hidden_layers=1)
    head = tiny_head(tmp_path_factory.mktemp("head"), taps=1, eagle_aux_hidden_state_layer_ids=[0])

    def runner(draft=None):
        draft = {"model": folder, "head": head}.get(draft)
        sizes = {"max_batch_size": 4, "max_step_tokens": 16, "speculates": ON_GPU}
        return ModelRunner(
            options(folder, device=DEVICE, graphs=True, draft=draft, **sizes), kernels=CudaKernels()
        )

    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:  # Triton's interpreter is slow, and has nothing to warm up.
            patch.setattr(warm_up, "every_path", lambda *_: [])
            patch.setattr(warm_up, "every_size", lambda *_: [])
        yield runner


@pytest.fixture(scope="module")
def answers(start):
    return serve(start(), [SAMPLED, PENALISED], overlap=False)


@pytest.mark.parametrize("draft", [None, "model", "head"])
def test_a_sampled_stream_is_verified_without_the_host_waiting(start, answers, draft, record_property):
    runner, proposer = start(draft), Three() if draft else knowing([[], *answers], "random")
    launch, steps = runner.launch, []

    def launch_without_waiting(batch, draws):
        steps.append(batch)
        with host_syncs_forbidden():
            return launch(batch, draws)

    runner.launch = launch_without_waiting
    found = serve(runner, [SAMPLED], overlap=True, proposer=proposer)
    record_property(
        f"proposals by {draft or 'the host'}", {"same_tokens": found == answers[:1], "steps": len(steps)}
    )
    assert found == answers[:1] and any(len(batch.proposed) for batch in steps)
    assert draft == "head" or len(steps) < COUNT


def test_penalties_count_only_accepted_tokens(start, answers):
    assert (
        serve(start(), [PENALISED], overlap=True, proposer=knowing([[], *answers], "random")) == answers[1:]
    )
