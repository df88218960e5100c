import random

from hypothesis import given
from hypothesis import strategies as st

from cluster.autoscaling.roles import HOLD_S, Needs, RoleAssigner, wanted_prefill
from cluster.members import new_member, sends_to

DELAY_S = 2


def needs(prefill, decode, streams=100, has_served=True):
    return Needs(prefill, decode, streams, has_served)


class Pool:
    def __init__(self, size):
        self.members, self.assigner, self.now = [], RoleAssigner(DELAY_S), 0
        self.add(size)
        self.run(needs(0, 0, has_served=False), 0.5)

    def add(self, count, generation=""):
        for _ in range(count):
            self.members.append(member := new_member("workers", "node", f"worker-{len(self.members):02}"))
            member.state, member.generation = "ready", generation

    def run(self, load, seconds):
        """Returns the roles' initials after that time."""
        for _ in range(round(2 * seconds)):
            self.now += 0.5
            roles = self.assigner.assign(self.members, "", load, self.now)
            for member in self.members:
                member.role = roles.get(member.id, member.role)
        return "".join(member.role[0] for member in self.members)


def test_roles_follow_a_lasting_load_both_ways_and_each_keeps_a_worker():
    pool = Pool(6)
    assert pool.run(needs(0, 0, streams=0), 100) == "pppddd"
    assert pool.run(needs(50, 0.1), DELAY_S) == "pppddd"
    assert pool.run(needs(50, 0.1), 0.5) == "pppppd"
    assert pool.run(needs(0, 50), HOLD_S - 1) == "pppppd"
    assert pool.run(needs(0, 50), 1) == "pddddd"


def test_a_queue_of_prompts_does_not_take_workers_that_streams_need():
    assert Pool(6).run(needs(50, 1.5), 60) == "ppppdd"


def test_brief_bursts_switch_nothing():
    pool = Pool(4)
    for _ in range(20):
        assert pool.run(needs(9, 0.5), DELAY_S) == pool.run(needs(1, 0.5), 0.5) == "ppdd"


@given(st.integers(2, 40), st.floats(0, 60), st.floats(0, 60), st.integers(0, 100), st.randoms())
def test_a_steady_load_settles_in_one_move(workers, prefill, decode, streams, chance):
    load = needs(prefill, decode, streams)
    settled = wanted_prefill(chance.randint(1, workers - 1), workers, load)
    assert 1 <= settled < workers
    assert wanted_prefill(settled, workers, load) == settled


def test_a_noisy_load_does_not_flap():
    pool, chance, seen = Pool(8), random.Random(0), []
    for _ in range(2000):
        seen.append(pool.run(needs(3.2 * chance.uniform(0.7, 1.3), 2 * chance.uniform(0.7, 1.3)), 0.5))
    assert len(set(seen)) <= 2 and seen == sorted(seen)


def test_a_role_that_loses_its_last_worker_gets_another_at_once():
    pool = Pool(3)
    pool.members[0].state = "draining"
    assert pool.run(needs(0, 0, streams=0), 0.5) == "ppd"
    pool.members[2].state = "draining"
    assert pool.run(needs(0, 0, streams=0), 0.5) == "pdd"


def test_a_new_assigner_keeps_the_roles_and_another_generation_copies_their_share():
    pool = Pool(4)
    assert pool.run(needs(2.5, 0.1), 10) == "pppd"
    pool.assigner = RoleAssigner(DELAY_S)
    pool.add(4, "next")
    assert pool.run(needs(0, 0, streams=0), 10) == "pppdpppd"
    assert all(sends_to(each, pool.members[3]) for each in pool.members[:3])
