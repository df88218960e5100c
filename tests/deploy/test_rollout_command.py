import pytest

from cluster.errors import BatonError
from deploy.cli import rollout


def stages(monkeypatch, *replies):
    def status():
        if isinstance(reply := unread.pop(0), Exception):
            raise reply
        return {"rollout": {"number": reply[0], "state": reply[1], "model": "other"}}

    monkeypatch.setattr(rollout, "POLL_S", 0)
    unread = list(replies)
    return [stage["state"] for stage in rollout.follow({"number": 2, "state": "checking"}, status)]


def test_it_follows_a_rollout_through_a_restart_of_the_control_plane(monkeypatch):
    replies = [(2, "starting"), BatonError("not answering"), (2, "starting"), (2, "done")]
    assert stages(monkeypatch, *replies) == ["checking", "starting", "done"]


@pytest.mark.parametrize(("number", "message"), [(3, "has replaced this one"), (0, "deployed again")])
def test_another_rollouts_end_is_not_taken_for_its_own(monkeypatch, number, message):
    with pytest.raises(BatonError, match=message):
        stages(monkeypatch, (number, "done"))
