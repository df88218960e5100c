"""Runs client programs in environments of their own, which have nothing of Baton's.

Set BATON_CLIENT_ENVIRONMENTS to a folder to keep the environments between runs.
"""

import json
import os
import subprocess
import venv
from pathlib import Path

AGENT_SDKS = ("openai-agents==0.30.0", "litellm==1.115.1")
# Without these, the SDKs would export traces and fetch tables of prices and headers.
_LOOPBACK_ONLY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
}


def python_with(name, requirements, tmp_path_factory):
    folder = Path(os.environ.get("BATON_CLIENT_ENVIRONMENTS") or tmp_path_factory.mktemp("clients")) / name
    python, ready = folder / "bin/python", folder / "ready"
    if not ready.exists():
        venv.create(folder, symlinks=True, with_pip=True)
        subprocess.run([python, "-I", "-m", "pip", "install", "-q", *requirements], check=True)
        ready.touch()
    return python


def run_client(python, script, url, *arguments):
    """Runs a script of this folder, which learns the address as a user's would. Gives the JSON it prints."""
    addresses = {
        "OPENAI_BASE_URL": f"{url}/v1",
        "HOSTED_VLLM_API_BASE": f"{url}/v1",
        "ANTHROPIC_API_BASE": url,
    }
    environment = (
        _LOOPBACK_ONLY | addresses | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused")
    )
    command = [python, Path(__file__).with_name(script), *arguments]
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])
