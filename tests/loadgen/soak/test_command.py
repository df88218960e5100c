"""`baton soak`: its flags and its exit status."""

import re

import pytest


async def test_a_soak_exits_by_its_verdict(mock, baton, summary):
    server = "--url", mock.grpc_url, "--metrics-url", f"{mock.url}/metrics"
    command = "soak", *server, "--duration", "0.5s", "--prompt-tokens", 10, "--output-tokens", 4
    assert (await baton(*command, "--max-drift", 1000)).status == 0 and summary()["passed"]
    assert summary()["rounds"][0]["memory/decode-1"] == 200e6
    mock.leaked_pages = 2
    code, _, err = await baton(*command, "--settle", 0.1)
    assert code == 1 and re.search(r"Page leak: .*decode-1 holds 2", err) and not summary()["passed"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--chaos", "--url", "http://127.0.0.1:8000"], "takes no --url"),
        (["--chaos", "--serve", "--ray-address=auto"], "cannot have --ray-address"),
        (["--faults", "3"], "--faults needs --chaos"),
    ],
)
async def test_chaos_is_refused_for_a_cluster_that_it_did_not_start(baton, flags, cause):
    code, _, err = await baton("soak", *flags)
    assert code == 1 and cause in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--duration", "soon"], "--duration: 'soon' is not a duration"),
        (["--duration", "0m"], "--duration must be above 0"),
        (["--max-drift", "1"], "--max-drift is a ratio"),
    ],
)
async def test_a_bad_flag_is_named(mock, baton, flags, cause):
    code, _, err = await baton("soak", "--url", mock.url, *flags)
    assert code == 1 and cause in err
