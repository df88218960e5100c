import pytest

from cluster.errors import SetupError
from cluster.model import host_memory, memory
from cluster.model.memory import GIB, MIB
from cluster.model.spec import spec_from_config
from tests.support.checkpoints import LLAMA_70B
from workers.models.loader import size_worker

LLAMA_8B = spec_from_config(
    LLAMA_70B
    | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32}
)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


@pytest.mark.parametrize("largest", [1, 3, 8, 100, 256, 1000])
def test_graph_buckets_end_at_the_largest_batch(largest):
    buckets = memory.graph_buckets(largest)
    assert buckets == sorted(set(buckets)) and (buckets[0], buckets[-1]) == (1, largest)


@pytest.mark.parametrize(
    ("dtype", "worker_tps", "kv_tokens", "message"),
    [
        ("auto", [1, 1], None, None),
        ("bfloat16", [2, 2], 8192, None),
        ("float32", [1, 1], None, r"59\.8 GiB of weights.*40\.0 GiB is available.*--dtype bfloat16.*int8"),
        ("auto", [1, 1, 2], None, "3 worker.*--colocated 1"),
        ("auto", [1, 1], 100_000, r"24\.4 GiB for 100,000 KV tokens.*lower --kv-tokens"),
    ],
)
def test_the_check_before_start_up(monkeypatch, dtype, worker_tps, kv_tokens, message):
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: 40 * GIB)
    workers = [size_worker(LLAMA_8B, tp, dtype) for tp in worker_tps]
    if message is None:
        assert memory.check_host_memory(workers, kv_tokens) is None
    else:
        with pytest.raises(SetupError, match=message):
            memory.check_host_memory(workers, kv_tokens)


def test_the_tightest_control_group_counts_and_cached_files_do_not(tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": "0::/pod/container"})
    for group, limit in {"pod/container": "max", "pod": 100 * MIB, "": 200 * MIB}.items():
        stat = f"anon {60 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}"
        files = {"memory.max": limit, "memory.current": 90 * MIB, "memory.stat": stat}
        write_files(tmp_path / "sys/fs/cgroup" / group, files)
    assert host_memory.available_host_bytes(tmp_path) == 40 * MIB


def test_a_version_1_control_group_mounted_at_the_container(tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": "3:cpu,cpuacct:/docker/abc\n2:memory:/docker/abc"})
    files = {
        "memory.limit_in_bytes": 100 * MIB,
        "memory.usage_in_bytes": 90 * MIB,
        "memory.stat": f"total_inactive_file {5 * MIB}",
    }
    write_files(tmp_path / "sys/fs/cgroup/memory", files)
    assert host_memory.available_host_bytes(tmp_path) == 15 * MIB


def test_without_control_groups_the_machine_counts(tmp_path):
    assert host_memory.available_host_bytes(tmp_path) > 100 * MIB
