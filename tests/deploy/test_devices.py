import pytest

from cluster.config.settings import Settings
from cluster.errors import SetupError
from deploy.ray.devices import NOMINAL_CPUS, Devices, choose_devices, with_default_pools


@pytest.mark.parametrize(
    ("settings", "gpus", "devices", "asked_of_ray"),
    [
        (Settings(decode_tp=2), 0, Devices(cuda=False, sharers=3), 0),
        (Settings(device="cpu"), 8, Devices(cuda=False, sharers=2), 0),
        (Settings(tp=2), 4, Devices(cuda=True, sharers=1), 2),
        (Settings(), 1, Devices(cuda=True, sharers=2), 0.5),
        (Settings(decode=2), 1, Devices(cuda=True, sharers=3), 0.3333),
    ],
)
def test_workers_get_gpus_of_their_own_or_share_the_only_one(settings, gpus, devices, asked_of_ray):
    assert choose_devices(settings, gpus) == devices
    assert devices.gpus_for(settings.tp) == asked_of_ray


@pytest.mark.parametrize("settings", [Settings(), Settings(device="cuda", max_batch_size=8)])
def test_a_single_gpu_gets_one_colocated_worker(settings):
    chosen = with_default_pools(settings, gpus=1)
    assert chosen.bounds == {"colocated": (1, 1)}
    assert choose_devices(chosen, gpus=1) == Devices(cuda=True, sharers=1)


@pytest.mark.parametrize(
    ("given", "gpus"),
    [
        ({}, 0),
        ({}, 2),
        ({"device": "cpu"}, 1),
        ({"prefill": 1}, 1),
        ({"decode": "1:2"}, 1),
        ({"colocated": 2}, 1),
        ({"decode_tp": 1}, 1),
        ({"disaggregate": "always"}, 1),
        ({"local_prefill_tokens": 64}, 1),
        ({"kv_transfer": "host"}, 1),
    ],
)
def test_other_machines_and_explicit_settings_keep_their_pools(given, gpus):
    assert with_default_pools(Settings(**given), gpus) == Settings(**given)


@pytest.mark.parametrize("gpus", [0, 1, 3])
def test_too_few_gpus_says_how_many_are_needed(gpus):
    with pytest.raises(
        SetupError, match=f"1 prefill at TP 2 and 1 decode at TP 2 need 4 GPUs, and {gpus} can"
    ):
        choose_devices(Settings(tp=2, device="cuda"), gpus)


def test_only_the_smallest_working_pools_must_fit_the_gpus():
    assert choose_devices(Settings(tp=2, prefill="1:8", decode="0:8"), 4) == Devices(cuda=True, sharers=1)
    with pytest.raises(SetupError, match="need 4 GPUs, and 2 can"):
        choose_devices(Settings(tp=2, prefill="0:8", decode="0:8"), 2)


def test_a_cluster_that_may_grow_needs_no_gpu_yet():
    assert choose_devices(Settings(tp=2, device="cuda"), 0, may_grow=True) == Devices(cuda=True, sharers=1)


@pytest.mark.parametrize(
    ("settings", "may_grow", "reserved", "sharers"),
    [
        (Settings(prefill=3, decode="1:6", decode_tp=2), False, 0, 15),
        (Settings(prefill=3, decode="1:6", decode_tp=2), True, NOMINAL_CPUS, 5),
        (Settings(prefill=3, decode="1:6", decode_tp=2, threads=4), True, 8, 4),
        (Settings(threads=4), True, 4, 2),
    ],
)
def test_cpu_workers_share_a_node_of_16_cpus_among_3(settings, may_grow, reserved, sharers):
    devices = choose_devices(settings, 0, may_grow=may_grow)
    assert devices.cpus_for(settings.tp_of("decode"), settings.threads) == reserved
    assert devices.sharers_on_node(settings, node_cpus=16, nodes=3) == sharers


def test_rays_gpu_ids_become_cuda_indices(monkeypatch):
    devices = Devices(cuda=True, sharers=1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.assigned([2, 3], 2) == ["cuda:2", "cuda:3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert devices.assigned(["6", "7"], 2) == ["cuda:2", "cuda:3"]
