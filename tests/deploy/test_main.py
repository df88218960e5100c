import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from cluster.errors import SetupError
from deploy.cli import main
from loadgen.errors import LoadError

SLOW_TO_IMPORT = {"aiohttp", "grpc", "huggingface_hub", "ray", "torch", "transformers"}
LIST_IMPORTS = """
import sys
from deploy.cli.main import app
for arguments in sys.argv[1:]:
    app(arguments.split(), standalone_mode=False)
    print(*sys.modules, file=sys.stderr)
"""


def test_version():
    result = CliRunner().invoke(main.app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"baton {version('baton-serve')}\n")


def test_the_help_imports_nothing_slow_and_other_commands_import_no_benchmark():
    command = [sys.executable, "-c", LIST_IMPORTS, "batch --help", "soak --help", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    _, after_soak, after_help = (set(line.split()) for line in done.stderr.splitlines())
    assert "loadgen.bench" not in after_soak
    assert "Run a benchmark" in done.stdout
    assert not SLOW_TO_IMPORT & after_help


@pytest.mark.parametrize(
    ("error", "message"),
    [(SetupError("no GPU"), "baton: no GPU"), (LoadError("it said\n\x1b[2J"), "baton: it said??[2J")],
)
def test_an_expected_failure_is_one_line(monkeypatch, error, message):
    def fail():
        raise error

    monkeypatch.setattr(main, "app", fail)
    with pytest.raises(SystemExit) as raised:
        main.main()
    assert raised.value.code == message
