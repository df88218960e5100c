"""How the tests are spread over pytest-xdist's workers.

`make gpu-check` loads this file in an image that has little more than torch and pytest, so it imports
nothing else.
"""

import os

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has about one core, and OpenMP threads that share a core spin while they wait.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A module's tests stay on one worker, so that its fixtures are built once."""
    if config.pluginmanager.hasplugin("xdist"):
        for test in items:
            if not test.get_closest_marker("xdist_group"):
                module = test.path.relative_to(config.rootpath).with_suffix("")
                test.add_marker(pytest.mark.xdist_group(".".join(module.parts[1:])))
