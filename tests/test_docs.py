"""The manual's links, policies, commands and programs."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from admission.policy import parse_policy
from tests.support import FLAG, server

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/internals/*.md"))]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These install, need a data set from the Hub, or are other suites.
NOT_RUN = "pip ", "make ", "lm_eval ", "prometheus ", "python -m benchmarks"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_and_policies_load(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()
    ):
        text = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.M)
        slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        assert not anchor or anchor in slugs, f"{path}#{anchor}"
    for kind, text in blocks_of(page):
        if kind == "yaml":
            parse_policy(text.encode(), origin=page.name)


class Reader:
    """Types a page's blocks in order, in a folder with the files that they name."""

    def __init__(self, folder, model, stack):
        self.folder, self.model, self.stack, self.url = folder, str(model), stack, None
        (folder / "examples").symlink_to(ROOT / "examples")
        (folder / "chats.jsonl").write_text(json.dumps({"messages": CHAT}))
        (folder / "texts.txt").write_text("Some text to score.")

    def yaml(self, text):
        for name in "policy.yaml", "teacher.yaml":
            (self.folder / name).write_text(text)

    def python(self, text):
        shown = re.findall(r"^print\(.*\)  # (.*)", text, re.M)
        printed = self._run(f"python -c {shlex.quote(text)}").splitlines()
        assert [line for line in shown if line not in printed] == []

    def console(self, text):
        command, _, shown = text.partition("\n")
        assert self._run(command.removeprefix("$ ")) == shown

    def sh(self, text):
        text = re.sub(r"\bMODEL\b|\bCOPY\b", self.model, text.replace("\\\n", ""))
        for line in re.sub(r" \[.*\]| +#.*", "", text).splitlines():
            if served := re.fullmatch(
                r"(?:ADMISSION_POLICY=(\S+) )?vllm serve (.*)", line
            ):
                policy = served[1] and (self.folder / served[1]).read_text()
                self._serve(*served[2].split(), policy=policy)
            elif not line.startswith(NOT_RUN):
                self._run(
                    line + " --url http://localhost:8000" * ("distill.py" in line)
                )

    def _serve(self, *arguments, policy=None):
        self.url = self.stack.enter_context(server(*arguments, policy=policy)).url

    def _run(self, command):
        if "localhost:8000" in command:
            if self.url is None:
                self._serve(SMOL, FLAG)
            command = re.sub("(http://)?localhost:8000", self.url, command)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        options = {"cwd": self.folder, "env": os.environ | {"PATH": path}, "text": True}
        done = subprocess.run(command, shell=True, capture_output=True, **options)
        assert done.returncode == 0, f"{command}\n{done.stderr[-3000:]}"
        return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in MANUAL if blocks_of(page)], ids=name_of
)
def test_commands_and_programs_run_and_print_what_is_shown(page, models, tmp_path):
    with ExitStack() as stack:
        reader = Reader(tmp_path, models("llama"), stack)
        for kind, text in blocks_of(page):
            if kind != "dockerfile":
                getattr(reader, kind)(text)
