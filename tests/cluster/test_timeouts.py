import runpy

import pytest

from cluster import timeouts

RELEASED = {
    "HEARTBEAT_S": 0.5,
    "SILENCE_LIMIT_S": 15,
    "SWEEP_S": 0.5,
    "PLACING_S": 4,
    "BUSY_REPORT_S": 0.25,
    "IDLE_REPORT_S": 1,
    "COUNTERS_EVERY_S": 5,
    "ROUTER_SILENCE_S": 5,
    "SETTLING_S": 2,
    "LEASE_S": 30,
    "TICK_S": 1,
    "MOVE_AFTER_S": 8,
    "TRANSFER_TIMEOUT_S": 20,
    "PING_EVERY_S": 1.5,
    "PING_TIMEOUT_S": 4.5,
    "CONNECT_TIMEOUT_S": 5,
    "FROZEN_LIMIT_S": 3.5,
    "WATCHDOG_SAMPLE_S": 0.25,
    "STUCK_LIMIT_S": 5,
    "ENGINE_WAKE_S": 1,
    "SHUTDOWN_GRACE_S": 10,
    "LEAVING_GRACE_S": 30,
}
DEADLINES = {
    "SILENCE_LIMIT_S",
    "LEASE_S",
    "TRANSFER_TIMEOUT_S",
    "PING_EVERY_S",
    "PING_TIMEOUT_S",
    "CONNECT_TIMEOUT_S",
}


@pytest.fixture
def at_scale(monkeypatch):
    def read(text):
        monkeypatch.setenv(timeouts.TIME_SCALE_VARIABLE, text)
        values = runpy.run_path(timeouts.__file__)
        return {name: values[name] for name in RELEASED}

    return read


@pytest.mark.parametrize("text", ["", "1"])
def test_the_default_is_as_released(at_scale, text):
    assert at_scale(text) == RELEASED


@pytest.mark.parametrize(("scale", "spared"), [(0.25, DEADLINES), (4, set())])
def test_a_small_scale_spares_the_deadlines_that_a_busy_process_could_miss(at_scale, scale, spared):
    fixed = spared | {"WATCHDOG_SAMPLE_S"}
    assert at_scale(str(scale)) == {
        name: seconds if name in fixed else seconds * scale for name, seconds in RELEASED.items()
    }


@pytest.mark.parametrize("scale", [timeouts.MIN_SCALE, 1, timeouts.MAX_SCALE])
def test_the_timeouts_keep_their_order_at_any_scale(at_scale, scale):
    seconds = at_scale(str(scale))
    for shorter, longer in [
        ("WATCHDOG_SAMPLE_S", "FROZEN_LIMIT_S"),
        ("FROZEN_LIMIT_S", "PING_TIMEOUT_S"),
        ("ENGINE_WAKE_S", "STUCK_LIMIT_S"),
        ("HEARTBEAT_S", "SILENCE_LIMIT_S"),
        ("IDLE_REPORT_S", "SETTLING_S"),
        ("MOVE_AFTER_S", "SHUTDOWN_GRACE_S"),
    ]:
        assert seconds[shorter] < seconds[longer]


@pytest.mark.parametrize("text", ["fast", "0", "-1", "0.01", "11", "nan", "inf"])
def test_a_bad_scale_is_refused_in_one_line(at_scale, text):
    with pytest.raises(SystemExit, match=f"BATON_TIME_SCALE must be a number from 0.1 to 10, not '{text}'"):
        at_scale(text)
