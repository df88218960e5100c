import shutil

import pytest

from tests.end_to_end.nodes.network import why_no_namespaces
from tests.end_to_end.nodes.ray_nodes import RayNodes, install_wheel


@pytest.fixture(scope="session")
def wheel_python(tmp_path_factory):
    if reason := why_no_namespaces():
        pytest.skip(f"cannot make network namespaces here: {reason}")
    return install_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def nodes(wheel_python):
    """The test starts them."""
    with RayNodes(wheel_python) as nodes:
        yield nodes
    shutil.rmtree(nodes.folder)
