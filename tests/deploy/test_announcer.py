from pathlib import Path

from cluster.config.settings import Settings
from deploy.local.announcer import Announcer
from deploy.ray.devices import Devices
from protos.admin_pb2 import PoolStatus, ScalingDecision
from protos.control_pb2 import Member, Membership


def lines(capsys):
    return [line.split(" s  ")[1] for line in capsys.readouterr().out.splitlines()]


def decode_pool(ids, target, decisions=(), **pool):
    return Membership(
        members=[Member(id=name, role="decode", state="starting") for name in ids],
        pools=[PoolStatus(role="decode", target_workers=target, **pool)],
        decisions=decisions,
    )


def test_decisions_and_unplaced_workers_are_told_once(capsys):
    announcer = Announcer(Settings())
    growth = ScalingDecision(number=1, role="decode", from_workers=1, to_workers=2, reason="[9] wait")
    for _ in range(2):
        announcer.members(decode_pool([], 2, [growth], unplaced_workers=1, unplaced_reason="no GPU"))
    assert lines(capsys) == [
        "decode grows from 1 to 2: [9] wait",
        "A decode worker cannot be placed yet: no GPU",
    ]


def test_a_replacement_is_promised_only_if_the_pool_is_short(capsys):
    announcer = Announcer(Settings())
    for ids, target in (["a", "b"], 2), (["a"], 1), ([], 1):
        announcer.members(decode_pool(ids, target))
    assert lines(capsys)[2:] == ["b has left", "a has left. A replacement will start."]


def test_gpus_that_a_cluster_lacks_are_waited_for(capsys):
    settings = Settings(colocated="2:9", tp=2)
    Announcer(settings).devices(settings, Devices(cuda=True, sharers=1), gpus=2)
    assert lines(capsys) == [
        "2 colocated at TP 2 need 4 GPUs, and 2 can be used here. Waiting for more nodes to join."
    ]


def test_the_default_for_one_gpu_is_told_only_when_it_was_chosen_for_the_user(capsys):
    for asked in (Settings(), Settings(colocated=1)):
        Announcer(asked).devices(Settings(colocated=1), Devices(cuda=True, sharers=1), gpus=1)
    (line,) = lines(capsys)
    assert line.startswith("There is one GPU, so one colocated worker")


def test_every_routers_address_is_printed_with_the_scheme_of_tls(capsys):
    Announcer(Settings(tls_cert="c", tls_key="k")).ready(
        Path("logs"), ["192.0.2.2", "192.0.2.1", "192.0.2.2"]
    )
    output = capsys.readouterr().out
    assert "OpenAI API  https://192.0.2.1:8000/v1  https://192.0.2.2:8000/v1\n" in output
    assert "baton generate --url grpcs://192.0.2.1:9000 " in output
