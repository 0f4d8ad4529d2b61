import os

import pytest
from pydantic import ValidationError

from admission.policy import Policy, PolicyError, load_policy
from admission.policy.file import MAX_FILE_BYTES

CLEAN = "mode: observe\nmemory:\n  budget: 512MiB\nqueue:\n  max_wait: 30\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "policy.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_policy(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.replace("512MiB", "512 MiB"),
        CLEAN.replace("512MiB", "0.5GiB  # half"),
        CLEAN.replace("512MiB", "0536870912"),  # not octal
        CLEAN.replace("30", '"30"'),
        CLEAN.replace("30", "3e1"),
        CLEAN + "cache:\nscoring: {}\n",
        f"---\n{CLEAN}...\n",
        '{"mode": "observe", "memory": {"budget": "512Mi"}, "queue": {"max_wait": 30}}',
    ],
)
def test_reads_a_policy_as_people_save_it(load, content):
    policy = load(content)
    assert policy.mode == "observe"
    assert policy.memory.budget == 512 * 2**20
    assert policy.queue.max_wait == 30
    assert (policy.cache, policy.scoring) == (Policy().cache, Policy().scoring)


@pytest.mark.parametrize(
    "content", ["", "# later\n", "---\n", "memory:\n", "memory:\n  budget: auto\n"]
)
def test_nothing_set_means_the_defaults(load, content):
    assert load(content) == Policy()


def test_the_smallest_sizes_are_legal(load):
    policy = load("memory: {budget: 1}\ncache: {size: 0}")
    assert (policy.memory.budget, policy.cache.size) == (1, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("mode: observe\nmode: enforce", "line 2: 'mode' is already set on line 1"),
        ("cache:\n  size: 0\n  size: 1", "line 3: 'cache.size' is already set"),
        ("memory:\n\tbudget: 1", "line 2: found a tab"),
        ("memory:\n  budgte: 1", "line 2: unknown key 'memory.budgte'; expected one"),
        ("memory:\nbudget: 1", "line 2: unknown key 'budget'; budget belongs indented"),
        ("memory:\n  budget: -5MiB", "line 2: memory.budget is '-5MiB'; expected auto"),
        ("memory:\n  budget: 0", "line 2: memory.budget is 0; expected auto or a size"),
        ("memory:\n  budget: 0.5", "memory.budget is '0.5'"),
        ("memory:\n  headroom_share: 80", "is '80'; expected a number above 0 and at"),
        ("queue:\n  max_wait: nan", "queue.max_wait is 'nan'"),
        ("scoring:\n  max_chunk_rows: 1.5", "expected auto or a whole number"),
        ("scoring:\n  max_chunk_rows: true", "scoring.max_chunk_rows is 'true'"),
        ("cache:\n  size:", "line 2: cache.size is empty"),
        ("cache:\n  size: [1]", "cache.size is a list"),
        ("cache: &a {size: *a}", "cache.size is a mapping"),
        ("mode: off", "line 1: mode is 'off'; expected enforce or observe"),
        ("memory: 1GiB", "memory is '1GiB'; expected 'key: value' lines for budget"),
        ("- mode", "the policy is a list"),
        ("[a]: 1", "line 1: a key must be a plain name"),
        ('"a\\nb": 1', r"unknown key 'a\nb'"),
        (
            "mode: 'enforce\n",
            "not valid YAML: while scanning a quoted scalar from line",
        ),
        ("mode: enforce\n---\nmode: observe", "line 2: not valid YAML"),
        ("# café".encode("latin-1"), "not UTF-8 text"),
        pytest.param("[" * 2000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(load, tmp_path, content, message):
    with pytest.raises(PolicyError) as raised:
        load(content)
    assert str(raised.value).startswith(str(tmp_path / "policy.yaml"))
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_the_size_limit(load):
    assert load("#" * MAX_FILE_BYTES) == Policy()
    with pytest.raises(PolicyError, match="over the limit of 1 MiB"):
        load("#" * (MAX_FILE_BYTES + 1))


def test_what_is_no_file_is_refused_without_blocking(tmp_path):
    with pytest.raises(PolicyError, match="No such file"):
        load_policy(tmp_path / "missing.yaml")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(PolicyError, match="not a regular file"):
            load_policy(path)


def test_a_policy_is_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        Policy().memory.budget = 1
