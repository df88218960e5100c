"""The check of torch against the NVIDIA driver, with a compiled stand-in for the driver."""

from pathlib import Path

import pytest
import torch

from cluster.errors import SetupError
from tests.support.fake_driver import install_driver, install_torch
from workers.process.driver import NO_DEVICE, Gpus, TorchBuild, find_gpus, installed_torch, require_gpus

INSTALL = "run `pip install torch==2.11.0+{0} --index-url https://download.pytorch.org/whl/{0}`".format


def test_the_build_is_read_without_importing_torch():
    assert installed_torch() == TorchBuild(torch.__version__, torch.version.cuda)


@pytest.mark.parametrize(("driver", "torch_cuda"), [(13000, "13.2"), (13010, "12.6"), (12020, "12.6")])
def test_any_driver_of_the_same_or_a_later_major_version_will_do(tmp_path, monkeypatch, driver, torch_cuda):
    install_driver(tmp_path, monkeypatch, cuda=driver, gpus=8)
    install_torch(monkeypatch, "2.11.0", torch_cuda)
    assert find_gpus() == Gpus(8)
    require_gpus()


@pytest.mark.parametrize(
    ("machine", "torch_cuda", "ending"),
    [
        ({"cuda": 12040}, "13.0", f"only CUDA 12.4: {INSTALL('cu126')}, or install driver 580 or later"),
        ({"cuda": 11080}, "13.0", "only CUDA 11.8: install driver 580 or later"),
        ({"cuda": 12080, "capability": 100}, "13.0", "only CUDA 12.8: install driver 580 or later"),
        ({"capability": 70}, "13.0", f"of compute capability 7.0: {INSTALL('cu126')}"),
        ({"capability": 100}, "12.6", f"of compute capability 10.0: {INSTALL('cu130')}"),
        ({}, None, f"cannot use this machine's GPU: {INSTALL('cu130')}"),
    ],
)
def test_a_mismatch_says_what_to_install(tmp_path, monkeypatch, machine, torch_cuda, ending):
    install_driver(tmp_path, monkeypatch, **machine)
    install_torch(monkeypatch, "2.11.0+local", torch_cuda)
    with pytest.raises(SetupError) as refusal:
        require_gpus()
    assert str(refusal.value).endswith(ending)


@pytest.mark.parametrize(
    ("machine", "visible", "problem"),
    [
        ({"cuda": None}, None, "LD_LIBRARY_PATH"),
        ({"status": 802}, None, "could not start (CUDA_ERROR_SYSTEM_NOT_READY)"),
        ({"status": NO_DEVICE}, "", "CUDA_VISIBLE_DEVICES='' hides"),
        ({"status": NO_DEVICE}, None, "its driver finds none"),
    ],
)
def test_a_gpu_that_cuda_cannot_reach_is_explained(tmp_path, monkeypatch, machine, visible, problem):
    install_driver(tmp_path, monkeypatch, **machine)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus = find_gpus()
    assert gpus.count == 0
    assert problem in gpus.problem


@pytest.mark.parametrize(
    ("probe", "remedy"), [("shutil.which", "install gcc"), ("sysconfig.get_path", "install python3-dev")]
)
def test_what_triton_builds_with_is_checked_too(tmp_path, monkeypatch, probe, remedy):
    install_driver(tmp_path, monkeypatch)
    install_torch(monkeypatch, "2.11.0", "13.0")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(probe, lambda *_: "")
    assert remedy in find_gpus().problem
    monkeypatch.setenv("BATON_KERNELS", "pytorch")
    assert not find_gpus().problem


@pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="this machine has a GPU")
def test_an_old_driver_on_a_machine_with_no_gpu_is_no_problem(tmp_path, monkeypatch):
    install_driver(tmp_path, monkeypatch, cuda=11080, gpus=0, status=NO_DEVICE)
    assert find_gpus() == Gpus()
    with pytest.raises(SetupError, match="no NVIDIA GPU"):
        require_gpus()
