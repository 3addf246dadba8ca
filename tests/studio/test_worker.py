"""The lifetime of the studio's training worker."""

import json
import subprocess
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import inkfit
from inkfit.api.warm_up import warm_up_training
from inkfit.studio import training
from inkfit.studio.launch import open_workspace
from inkfit.studio.server import create_app
from testkit.datasets import write_shapes_dataset
from testkit.studio import stub_training
from tests.studio.test_models import wait_until
from tests.studio.test_server import SEVEN, post_request


@pytest.fixture
def processes(monkeypatch):
    """Every worker process that has started, in order."""
    started = []

    class RecordedWorker(training._Worker):
        def __init__(self):
            super().__init__()
            started.append(self.process)

    monkeypatch.setattr(training, "_Worker", RecordedWorker)
    stub_training(monkeypatch)
    return started


def create_prewarming_client(source=None):
    app = create_app(*open_workspace(source, None), prewarm=True)
    headers = {"Authorization": f"token {app.state.token}"}
    return TestClient(app, base_url="http://127.0.0.1", headers=headers)


def train_until_finished(client):
    post_request(client, "train")
    wait_until(lambda: client.get("/api/training?timeout=1").json()["state"] != "running")
    return client.get("/api/training").json()["state"]


def test_one_worker_starts_with_the_first_example_and_exits_with_the_studio(processes):
    with create_prewarming_client() as client:
        post_request(client, "predict", SEVEN)
        client.get("/api/read/files")
        assert not processes
        post_request(client, "add-example", SEVEN, name="7")
        (process,) = processes
        assert [train_until_finished(client), train_until_finished(client)] == ["done", "done"]
        assert (processes, process.poll()) == ([process], None)
    assert process.poll() is not None


def test_a_worker_that_died_while_idle_is_replaced(processes):
    with create_prewarming_client(str(write_shapes_dataset("data", 1))) as client:
        processes[0].kill()
        processes[0].wait()
        assert train_until_finished(client) == "done"
    assert len(processes) == 2


def test_a_crash_fails_only_its_own_training(processes, monkeypatch):
    stub_training(monkeypatch, "raise SystemExit(0)")
    with create_prewarming_client(str(write_shapes_dataset("data", 1))) as client:
        assert train_until_finished(client) == "failed"
        stub_training(monkeypatch)
        assert train_until_finished(client) == "done"


def test_cancelling_replaces_the_worker(processes, monkeypatch):
    stub_training(monkeypatch, "import threading; threading.Event().wait()")
    with create_prewarming_client(str(write_shapes_dataset("data", 1))) as client:
        post_request(client, "train")
        assert client.get("/api/training?timeout=0.01").json()["state"] == "running"
        stub_training(monkeypatch)
        assert post_request(client, "cancel").json()["state"] == "cancelled"
        assert [process.poll() is None for process in processes] == [False, True]
        assert train_until_finished(client) == "done"


def test_the_worker_survives_an_error_and_exits_when_its_input_closes():
    write_shapes_dataset("data", 1, names=["circle"])
    request = {"data_directory": "data", "run_directory": "run", "start_from": None}
    process = subprocess.run(
        training._WORKER_COMMAND, input=f"{json.dumps(request)}\n" * 2,
        capture_output=True, text=True, timeout=120, check=True,
    )  # fmt: skip
    events = [event for event in map(json.loads, process.stdout.splitlines()) if "error" in event]
    assert [event["error"]["code"] for event in events] == ["training.too_few_classes"] * 2


def test_warming_up_writes_no_file_and_changes_no_result(monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    data, settings = write_shapes_dataset("data", 2), {"epoch_size": 16, "epochs": 1, "holdout": 0}
    expected = inkfit.train(data, out="cold", **settings).run.read("weights.safetensors")
    paths = set(Path().rglob("*"))
    warm_up_training()
    assert set(Path().rglob("*")) == paths
    assert inkfit.train(data, out="warm", **settings).run.read("weights.safetensors") == expected
