import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import deploy
from cluster.config.settings import DECLARATIONS, Settings, flag
from cluster.errors import SetupError
from deploy.cli.flags import settings_flags
from deploy.cli.main import app

SERVE = typer.main.get_command(app).commands["serve"]


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("BATON_API_KEY", raising=False)


def run(arguments, *names, **options):
    """What a command that takes the settings `names`, and a flag of its own, receives."""
    command, received = typer.Typer(), []

    @command.command()
    @settings_flags(*names, **options)
    def record(settings: Settings, gpu: str = "h100"):
        received.extend([settings, gpu])

    result = CliRunner().invoke(command, arguments.split(), catch_exceptions=False)
    return received or result.exit_code


def test_every_setting_is_a_flag():
    assert {parameter.name for parameter in SERVE.params if not parameter.hidden} == {"config", *DECLARATIONS}


def test_every_flag_is_in_the_table_of_the_docs():
    page = (Path(deploy.__file__).parent.parent / "docs/configuration.md").read_text()
    table = "\n".join(line for line in page.splitlines() if line.startswith("|"))
    documented = {name.replace("--no-", "--") for name in re.findall(r"--[a-z][a-z-]*", table)}
    names = {key for name, declared in DECLARATIONS.items() for key in (name, *declared.aliases)} - {"model"}
    assert set(map(flag, names)) - documented == set()


def test_the_help_gives_defaults_and_aliases():
    helps = {parameter.name: parameter.help for parameter in SERVE.params}
    assert helps["scale_down_delay"].endswith("Default: 60.")
    assert helps["prefix_cache"].endswith("Default: on. Also spelt --enable-prefix-caching.")
    assert helps["local_prefill_tokens"].endswith("Default: CPU 32, GPU 256. Also spelt --assist-tokens.")
    assert "Default" not in helps["colocated"]


def test_flags_of_every_type_reach_the_settings():
    arguments = "tiny --decode 1:4 --tp 2 --worker-wait 0.5 --dtype float16 --no-prefix-cache"
    expected = Settings(
        model="tiny", decode="1:4", tp=2, worker_wait=0.5, dtype="float16", prefix_cache=False
    )
    assert run(arguments) == [expected, "h100"]


def test_flags_and_the_environment_win_over_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "baton.yaml").write_text("tp: 2\nrouters: 3\nassist_tokens: 4\napi_key: old")
    monkeypatch.setenv("BATON_API_KEY", "new")
    settings, _ = run(f"--config {path} --tp 4 --local-prefill-tokens 8")
    assert settings == Settings(tp=4, routers=3, local_prefill_tokens=8, api_key="new")


def test_an_alias_works_alone_but_not_beside_the_new_name():
    assert run("--assist-tokens 8")[0] == Settings(local_prefill_tokens=8)
    with pytest.raises(SetupError, match="given twice"):
        run("--assist-tokens 8 --local-prefill-tokens 8")


def test_a_bad_value_names_its_flag():
    with pytest.raises(SetupError, match="--device must be auto or cpu or cuda, not 'tpu'"):
        run("--device tpu")


def test_a_command_may_take_only_some_flags_and_still_read_a_whole_file(tmp_path):
    (path := tmp_path / "baton.yaml").write_text("routers: 3")
    assert run(f"--config {path} --tp 2 --gpu l4", "tp") == [Settings(tp=2, routers=3), "l4"]
    assert run("--routers 3", "tp") == 2
    assert run(f"--config {path}", "tp", config_file=False) == 2
