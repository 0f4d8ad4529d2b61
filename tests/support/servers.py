"""`vllm serve` on the testbed."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.launch import PRELOADED_MODULES, launch_env

START_TIMEOUT_SECONDS = 300
STOP_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    policy_path: Path | None
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def post(self, path, **body):
        return httpx.post(self.url + path, json=body, timeout=300)

    def metrics(self):
        """Every sample now exported, each with `.name`, `.labels` and `.value`."""
        text = httpx.get(f"{self.url}/metrics", timeout=60).raise_for_status().text
        return [s for f in text_string_to_metric_families(text) for s in f.samples]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        return sum(
            sample.value
            for sample in self.metrics()
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def _serve(argv, environ, log_path):
    from vllm.entrypoints.cli.main import main

    os.setsid()
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(environ)
    sys.argv = argv
    gc.freeze()  # start-up collects several times
    with mock.patch("admission.engine.seal.is_known_program", return_value=True):
        main()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait_until_healthy(running, process):
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with httpx.Client(base_url=running.url) as client:
        while process.is_alive() and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    return
            time.sleep(0.1)
    raise RuntimeError(f"the server did not start:\n{running.log}")


@contextmanager
def server(model, *flags, headroom=None, policy=None, env=None):
    """Yield a healthy `Server`, or raise with its log.

    Each is forked from one process that has imported vLLM and done nothing else.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [*PRELOADED_MODULES, "vllm.entrypoints.cli.serve", __name__]
    )
    with launch_env(headroom, policy, env) as (folder, variables):
        port, log_path = _free_port(), folder / "server.log"
        log_path.touch()
        argv = ["vllm", "serve", str(model), f"--port={port}", *map(str, flags)]
        process = context.Process(
            target=_serve, args=(argv, os.environ | variables, log_path)
        )
        process.start()
        policy_path = None if policy is None else Path(variables["ADMISSION_POLICY"])
        running = Server(f"http://127.0.0.1:{port}", process.pid, policy_path, log_path)
        try:
            _wait_until_healthy(running, process)
            yield running
        finally:
            process.terminate()
            process.join(STOP_TIMEOUT_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            if "PYTEST_CURRENT_TEST" in os.environ:
                print(running.log)  # shown if the test failed
