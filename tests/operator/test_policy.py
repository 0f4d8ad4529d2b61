import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.policy import Policy, PolicyError, flatten, load_policy, parse_policy
from admission.policy.file import MAX_FILE_BYTES

CLEAN = "mode: observe\nmemory:\n  budget: 512MiB\nqueue:\n  max_wait: 30\n"
# Each would take gigabytes if its aliases were spelt out.
KEYS = ", ".join(f"k{i}: 1" for i in range(800))
ALIASED = f"a: &a {{{KEYS}}}\n" + "".join(f"b{i}: *a\n" for i in range(800))
DOUBLINGS = ", ".join(f"&a{i + 1} [*a{i}, *a{i}]" for i in range(60))
LAUGHS = f"cache: {{size: [&a0 [1], {DOUBLINGS}]}}"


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


def test_long_comments_and_a_cache_size_in_bytes_are_legal(load):
    notes = "# why we chose this, at length\n" * 5000
    assert load(f"{notes}cache:  # {'x' * 30_000}\n  size: 65536").cache.size == 65536
    with pytest.raises(PolicyError, match="line 5001: unknown key 'cach'"):
        load(notes + "cach: {}")


def test_small_sizes_are_legal_with_a_unit(load):
    policy = load("memory: {budget: 8KiB, host_budget: 1 B}\ncache: {size: 0}")
    assert (policy.memory.budget, policy.memory.host_budget) == (8192, 1)
    assert policy.cache.size == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("mode: observe\nmode: enforce", "line 2: 'mode' is already set on line 1"),
        ("cache:\n  size: 0\n  size: 1", "line 3: 'size' is already set"),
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
        ("cache: {size: {a: 1}}", "cache.size is a mapping"),
        ("cache: &a {size: *a}", "line 1: not valid YAML"),
        ("memory:\n  budget: 512", "line 2: memory.budget is '512'; a size with no"),
        ("memory: {budget: 512}", "did you mean 512MiB?"),
        ("memory: {budget: 512B}", "sampling one token takes at least 8 KiB"),
        ("memory: {host_budget: 4}", "did you mean 4GiB?"),
        ("memory: {host_budget: 256}", "did you mean 256MiB?"),
        ("latency: {max_token_gap: 50}", "such as 0.05 for 50 ms"),
        ("latency: {max_token_gap: 0.00005}", "seconds from 0.001"),
        ("scoring: {max_chunk_rows: 99999999999999999999}", "max_chunk_rows is"),
        ('\nmode: "\\U00110000"', "line 2: not valid YAML"),
        ('"\\ud800": 1', "is not valid text"),
        ('memory: {"\\ud800": 1}', "is not valid text"),
        pytest.param("%YAML 1." + "1" * 5000, "line 1: not valid YAML", id="version"),
        pytest.param(
            f"cache: {{size: 1{' ' * 16_000}x}}", "cache.size is", id="spaces"
        ),
        pytest.param(ALIASED, "unknown key", id="aliased"),
        pytest.param(LAUGHS, "cache.size is a list", id="laughs"),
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
    with pytest.raises(PolicyError, match="over 16,384 characters without comments"):
        load("a: b\n" * 4000)


def test_what_is_no_file_is_refused_without_blocking(tmp_path):
    with pytest.raises(PolicyError, match="No such file"):
        load_policy(tmp_path / "missing.yaml")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(PolicyError, match="not a regular file"):
            load_policy(path)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("default", {}),
        ("batch-evaluation", {"memory.headroom_share": "0.9", "cache.size": "2 GiB"}),
        (
            "chat-server",
            {
                "memory.host_budget": "2 GiB",
                "scoring.max_rows_per_step": "1024",
                "queue.max_wait": "30.0",
                "cache.size": "64 MiB",
            },
        ),
        (
            "shared-gpu",
            {
                "memory.budget": "256 MiB",
                "memory.headroom_share": "0.5",
                "queue.max_wait": "300.0",
            },
        ),
    ],
)
def test_the_first_releases_policies_mean_what_they_did(name, meaning):
    defaults = {
        "mode": "enforce",
        "memory.budget": "auto",
        "memory.headroom_share": "0.8",
        "memory.host_budget": "auto",
        "scoring.head": "auto",
        "scoring.max_chunk_rows": "auto",
        "scoring.max_rows_per_step": "null",
        "queue.max_wait": "null",
        "cache.size": "256 MiB",
        # Later keys, at the values that change nothing.
        "scoring.apply_temperature": "false",
        "scoring.serve_hidden_states": "false",
        "latency.max_token_gap": "null",
        "queue.order": "arrival",
        "cache.fixed_model": "false",
    }
    path = Path(__file__).with_name("first_policies") / f"{name}.yaml"
    assert flatten(load_policy(path)) == defaults | meaning


NAMES = sorted({name for key in flatten(Policy()) for name in key.split(".")})
PIECES = st.sampled_from(
    [
        *NAMES,
        *(f"\n  {name}: " for name in NAMES),
        *"[]{}:,&*!|>'\"%@`#?-~\\\t\n\r\0 .",
        *("&a ", "*a", "<<: ", "? ", "!!int ", "!!null ", "!!binary ", "!!set "),
        *("---\n", "%YAML 1.", "%TAG ! ", '"\\U00110000"', '"\\ud800"', '"\\x'),
        *("null", "auto", "nan", "1e999", "-1", "0", "9" * 5000, "MiB", "٣", "\x85"),
    ]
)
EVERY_KEY = (Path(__file__).parents[2] / "configs/default.yaml").read_text()
VALUES = st.lists(PIECES, max_size=4).map("".join)


@st.composite
def edited_policies(draw):
    if draw(st.booleans()):
        *section, name = draw(st.sampled_from(list(flatten(Policy())))).split(".")
        return ":\n  ".join((*section, f"{name}: {draw(VALUES)}")).encode()
    start = draw(st.integers(0, len(EVERY_KEY)))
    end = start + draw(st.integers(0, 20))
    return (EVERY_KEY[:start] + draw(VALUES) + EVERY_KEY[end:]).encode()


@settings(derandomize=True, max_examples=1000, deadline=None)
@given(edited_policies() | VALUES.map(str.encode) | st.binary())
def test_any_content_gives_a_policy_or_one_short_printable_line(content):
    try:
        flatten(parse_policy(content, "policy.yaml"))
    except PolicyError as error:
        message = str(error)
    else:
        return
    assert message.isprintable()
    assert len(message) < 400
