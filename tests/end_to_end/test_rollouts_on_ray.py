"""Rollouts under load on a real Ray: by `baton rollout`, and by a changed Serve config."""

import re
import shutil
import subprocess

import pytest

from cluster.model.checkpoint import weights_fingerprint
from tests.end_to_end.declared import GPUS, Declared, until
from tests.support.live import BATON, Live, survivors
from tests.support.rollouts import broken_copy, checked_load, two_models

pytestmark = pytest.mark.long

FLAGS = ["--dtype", "float32", "--device", "cpu", "--disaggregate", "always", "--kv-tokens", 8192]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return two_models(tmp_path_factory.mktemp("models"))


def rolling_out(cluster, model):
    command = [*BATON, "rollout", str(model), "--url", cluster.grpc_url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def has_only(cluster, model, count):
    listed = [(worker["state"], worker["weights"]) for worker in cluster.workers()]
    return listed == [("ready", weights_fingerprint(model))] * count


def rollout_ends(cluster, number):
    def ended():
        rollout = cluster.status()["rollout"]
        return rollout["number"] == number and rollout["state"] in ("done", "failed") and rollout

    return until(ended)


def replicas(cluster, deployment):
    title = re.compile(rf"ServeReplica:\w+:{deployment}")
    return [process for process in cluster.processes() if title.search(str(survivors([process])))]


def test_by_the_command(models, tmp_path):
    old, new = models
    with Live(old, *FLAGS) as cluster:
        with checked_load(cluster, old, new) as answers:
            assert cluster.baton("rollout", str(new)).endswith("is done\n")
            assert has_only(cluster, new, 2)
        assert answers.orders() == {("old", "new")}
        assert cluster.metric("baton_request_migrations_total") == 0

        with checked_load(cluster, old, new) as answers:
            before = cluster.worker_ids()
            with rolling_out(cluster, broken_copy(old, tmp_path / "broken")) as command:
                printed = command.stdout.read()
            assert command.returncode == 1 and "model.norm.weight" in printed
            until(lambda: cluster.worker_ids() == before)
        assert answers.orders() == {("new",)}

        with checked_load(cluster, old, new) as answers, rolling_out(cluster, old) as command:
            (serving,) = cluster.workers("decode")
            starting = until(lambda: [w for w in cluster.workers() if w["id"] not in before and w["pids"]])
            for worker in (serving, starting[0]):
                cluster.ranks_of(worker)[0].kill()
            (control_plane,) = replicas(cluster, "control-plane")
            control_plane.kill()
            assert command.stdout.read().endswith("is done\n")
            until(lambda: has_only(cluster, old, 2))
        assert answers.orders() == {("new", "old")}
        assert not any("Traceback" in line for line in cluster.output)


def test_a_pool_that_cannot_start_on_overwritten_weights_says_why_and_a_rollout_mends_it(models, tmp_path):
    old, new = models
    folder = shutil.copytree(old, tmp_path / "served")
    with Live(folder, *FLAGS) as cluster:
        shutil.copytree(new, tmp_path / "next")
        shutil.rmtree(folder)
        (tmp_path / "next").rename(folder)
        cluster.drain(*cluster.ready_ids("decode"))
        until(lambda: "baton rollout" in cluster.status()["pools"][1]["start_failure"])
        # Serve gives a new deployment up after three failed starts, and must not give this one up.
        until(lambda: sum("have changed since" in line for line in cluster.output) > 3)
        assert cluster.baton("rollout", str(folder)).endswith("is done\n")
        until(lambda: has_only(cluster, new, 2))
        with checked_load(cluster, old, new) as answers:
            pass
        assert answers.orders() == {("new",)}


def test_by_a_changed_serve_config(models, tmp_path):
    old, new = models
    pools = {"prefill": 1, "decode": 1, "disaggregate": "always", "kv_tokens": 8192}
    with Declared(model=str(old), dtype="float32", **pools) as cluster:
        routers = replicas(cluster, "router")
        with checked_load(cluster, old, new) as answers:
            before = cluster.worker_ids()
            cluster.change(model=str(broken_copy(new, tmp_path / "broken")))
            assert "model.norm.weight" in rollout_ends(cluster, 1)["detail"]
            assert before <= cluster.worker_ids() and answers.orders() == {("old",)}
            cluster.change(model=str(new), max_model_len=200)
            assert rollout_ends(cluster, 2)["state"] == "done"
            assert has_only(cluster, new, 2) and cluster.status()["max_model_len"] == 200
        assert answers.orders() == {("old", "new")}

        cluster.fix_sizes(prefill=1, decode=GPUS - 1)
        with checked_load(cluster, old, new) as answers:
            cluster.change({"prefill": 1, "decode": GPUS - 1}, model=str(old))
            assert rollout_ends(cluster, 3)["state"] == "done"
            assert has_only(cluster, old, GPUS), "with every GPU taken, the pools keep their sizes"
        assert answers.orders() == {("new", "old")}
        assert len(routers) == 1 and replicas(cluster, "router") == routers

        # Any other setting restarts every replica, and the old workers must not stay under the new name.
        cluster.change(model=str(new), max_queue=77)
        until(lambda: not survivors(routers))
        until(lambda: cluster.healthy() and has_only(cluster, new, 2))
        with checked_load(cluster, old, new) as answers:
            pass
        assert answers.orders() == {("new",)}


def test_a_corrected_model_mends_a_first_deployment_that_serve_gave_up(models, tmp_path):
    class GivenUp(Declared):
        def _is_up(self):
            return self._call("failure")

    old, new = models
    with GivenUp(model=str(broken_copy(old, tmp_path / "broken")), kv_tokens=8192) as cluster:
        cluster.change(model=str(old))
        until(lambda: cluster.healthy() and has_only(cluster, old, 2))
        routers = replicas(cluster, "router")
        cluster.change(model=str(new))
        assert rollout_ends(cluster, 1)["state"] == "done"
        assert replicas(cluster, "router") == routers
