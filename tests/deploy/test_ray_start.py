import os
import shutil
from pathlib import Path

import pytest

from cluster.errors import SetupError
from deploy.ray import start


def test_a_ray_that_is_too_slow_to_start_is_one_clear_error_and_keeps_its_logs(monkeypatch):
    def time_out(**_):
        raise Exception("The current node timed out during startup. This could happen because ...")

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("ray.init", time_out)
    monkeypatch.setattr(start, "_end", lambda processes: None)  # They are pytest's, not Ray's.
    with pytest.raises(SetupError, match="too busy") as raised, start.embedded_ray(processes=1, gpus=0):
        pass
    logs = Path(str(raised.value).rpartition("(logs: ")[2].removesuffix(")"))
    assert (logs.parents[1] / "driver.log").exists()
    shutil.rmtree(logs.parents[1])
