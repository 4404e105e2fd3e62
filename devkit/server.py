"""A private ComfyUI server, driven over its HTTP API."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from . import paths, serve
from .graph import Node, call_function, create_node

START_TIMEOUT_S = 180
NODES_WITH_UI_OUTPUT = (
    *("VDCLearnCondition", "VDCApplyEdit", "VDCLoadCondition"),
    *("VDCLoadPairs", "VDCLearnFolder", "VDCStackEdits", "VDCRestoreFullSize"),
    "VDCAdjustEdit",
)


class WorkflowError(Exception):
    """ComfyUI refused a workflow, or a node failed."""


class WorkflowCancelled(WorkflowError):
    """The workflow was interrupted."""


class Server:
    def __init__(self, base_directory: Path, port: int, process: subprocess.Popen[bytes]) -> None:
        self.base_directory, self.port, self.process = base_directory, port, process
        self.client_id = uuid.uuid4().hex
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @property
    def log(self) -> str:
        return (self.base_directory / "server.log").read_text("utf-8", "replace")

    @property
    def conditions_directory(self) -> Path:
        return self.base_directory / "models" / "visual_conditions"

    def send_request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.port}{path}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        try:
            with self._opener.open(request) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise WorkflowError(error.read().decode()) from None

    def queue_nodes(self, *outputs: Node) -> tuple[str, list[str]]:
        prompt: dict[str, Any] = {}
        keys = [output.add_to(prompt) for output in outputs]
        for output in outputs:  # ComfyUI runs only what an output node needs
            if output.kind in NODES_WITH_UI_OUTPUT:
                call_function("devkit.exchange:pass_through", output).add_to(prompt)
        return self.post_prompt(prompt), keys

    def post_prompt(self, prompt: dict[str, Any]) -> str:
        response = self.send_request("/prompt", {"prompt": prompt, "client_id": self.client_id})
        if response["node_errors"]:
            raise WorkflowError(json.dumps(response["node_errors"]))
        return str(response["prompt_id"])

    def wait_for_outputs(self, prompt_id: str, keys: list[str]) -> list[dict[str, Any]]:
        """Return the UI output of each node in `keys`."""
        while not (history := self.send_request(f"/history/{prompt_id}").get(prompt_id)):
            self.require_alive()
            time.sleep(0.01)
        for event, details in history["status"]["messages"]:
            if event == "execution_interrupted":
                raise WorkflowCancelled
            if event == "execution_error":
                error = WorkflowError(details["exception_message"].strip())
                raise error from RuntimeError("".join(details["traceback"]))
        return [history["outputs"].get(key, {}) for key in keys]

    def run_nodes(self, *outputs: Node) -> list[dict[str, Any]]:
        return self.wait_for_outputs(*self.queue_nodes(*outputs))

    def fetch_lists(self, *values: Node) -> list[list[Any]]:
        """Return the list of items on each of the outputs `values`."""
        saved = self.run_nodes(
            *(call_function("devkit.exchange:save_value", value) for value in values)
        )
        return [[torch.load(path) for path in ui_output["text"]] for ui_output in saved]

    def fetch_values(self, *values: Node) -> list[Any]:
        return [item for (item,) in self.fetch_lists(*values)]

    def upload_value(self, value: object) -> Node:
        """Return a node whose output is `value`."""
        path = self.base_directory / "input" / f"{uuid.uuid4().hex}.pt"
        torch.save(value, path)
        return call_function("torch:load", f=str(path))

    def upload_image(self, image: torch.Tensor) -> Node:
        """Return a node whose output is (count, channels, height, width) `image`, as an IMAGE."""
        return self.upload_value(image.movedim(1, -1).contiguous())

    def load_image(self, path: Path) -> Node:
        name = f"{uuid.uuid4().hex}{path.suffix}"
        shutil.copyfile(path, self.base_directory / "input" / name)
        return create_node("LoadImage", image=name)

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise WorkflowError(f"ComfyUI stopped:\n{self.log[-3000:]}")


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def start_server(
    flags: Sequence[str] = (), model_directories: Sequence[Path] = ()
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="vdc é ") as name:
        base_directory, port = Path(name), find_free_port()
        serve.link_directory(
            paths.PACK / "devkit" / "harness", base_directory / "custom_nodes" / "harness"
        )
        command = serve.prepare_command(
            base_directory, ["--port", str(port), *flags], model_directories
        )
        with (base_directory / "server.log").open("wb") as log:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=paths.build_environment()
            )
        try:
            server = Server(base_directory, port, process)
            _wait_until_ready(server)
            yield server
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(server: Server) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            server.send_request("/system_stats")
            return
        except OSError:
            server.require_alive()
            time.sleep(0.1)
    raise WorkflowError(f"ComfyUI did not start:\n{server.log[-3000:]}")
