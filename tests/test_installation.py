"""The lock file, telemetry settings, and an environment without torch."""

import os
import subprocess
import sys
import tomllib
from urllib.parse import urlsplit

import pytest

from testkit.files import ROOT

_TELEMETRY_VARIABLES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")
_SEVEN = str(ROOT / "examples/seven.png")


def run_command_after(setup_code, *arguments):
    code = f"import os, sys\n{setup_code}\nfrom inkfit.cli import main\nmain()"
    environment = {k: v for k, v in os.environ.items() if k not in _TELEMETRY_VARIABLES}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_lock_file_has_one_public_index_and_no_local_path():
    packages = tomllib.loads((ROOT / "uv.lock").read_text(encoding="utf-8"))["package"]
    sources = [package["source"] for package in packages if package["name"] != "inkfit"]
    assert {urlsplit(source["registry"]).netloc.split(".")[0] for source in sources} == {"pypi"}
    wheel_urls = [wheel["url"] for package in packages for wheel in package.get("wheels", [])]
    assert len({urlsplit(url)[:2] for url in wheel_urls}) == 1


def test_telemetry_is_disabled_before_onnxruntime_loads():
    hook = f"""
def report_variables(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print("variables:", *map(os.environ.get, {_TELEMETRY_VARIABLES}))
sys.addaudithook(report_variables)"""
    assert "variables: 1 1" in run_command_after(hook, "predict", "digits", _SEVEN).stdout


@pytest.mark.parametrize("command", ["train mnist", "sweep mnist lr=1,2", "inspect mlp"])
def test_a_command_that_needs_torch_gives_one_message_without_it(command):
    result = run_command_after("sys.modules['torch'] = None", *command.split())
    assert result.returncode == 1
    assert "pip install torch" in result.stderr
    assert "Traceback" not in result.stderr


def test_predict_works_without_torch():
    result = run_command_after("sys.modules['torch'] = None", "predict", "digits", _SEVEN, "--json")
    assert '"label": "7"' in result.stdout
