"""Real Prometheus and promtool, and the dashboard's queries for them."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import yaml

ROOT = Path(__file__).parents[2]

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool: apt-get install prometheus",
)


def promtool(*args, stdin=None):
    result = subprocess.run(
        ["promtool", *args], input=stdin, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def admission_lines(exposition):
    """Our part of a /metrics page."""
    return "".join(re.findall(r"(?m)^(?:# \w+ )?admission_.*\n", exposition))


def dashboard():
    return json.loads((ROOT / "dashboards/admission.json").read_text())


def panel_queries():
    """Every panel's queries, by its title."""
    return {
        panel["title"]: [target["expr"] for target in panel["targets"]]
        for panel in dashboard()["panels"]
        if panel["type"] != "row"
    }


def alert_rules():
    (group,) = yaml.safe_load((ROOT / "dashboards/alerts.yaml").read_text())["groups"]
    return group["rules"]


def eventually(condition, seconds=30):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value


@dataclass(frozen=True)
class Prometheus:
    url: str

    def query(self, expression, at=None):
        """(labels, value) for each series of the result."""
        params = {"query": expression} | ({"time": at} if at else {})
        reply = httpx.get(f"{self.url}/api/v1/query", params=params)
        assert reply.is_success, reply.text
        result = reply.json()["data"]["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def next_scrape(self):
        """Wait for a good scrape that began after this call, and give its time."""
        query = f"timestamp(up) > {time.time()} and up == 1"

        def scraped():
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/-/ready").is_success and self.query(query)

        ((_, at),) = eventually(scraped)
        return at


@contextmanager
def prometheus(target_url, folder):
    """Run the example configuration against one server, scraping every second."""
    from tests.support.servers import _free_port

    config = yaml.safe_load((ROOT / "configs/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(ROOT / "configs" / f) for f in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [target_url.removeprefix("http://")]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{_free_port()}"
    command = [
        "prometheus",
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
        "--log.level=warn",
    ]
    with subprocess.Popen(command) as process:
        try:
            running = Prometheus(f"http://{address}")
            running.next_scrape()
            yield running
        finally:
            process.terminate()
