"""A real server that is open to any request."""

import json
import socket

import httpx
import psutil
import pytest
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.exceptions import EngineDeadError

from tests.operator.prometheus import eventually
from tests.support import (
    FLAG,
    MIB,
    engine,
    generate,
    metric,
    narrow_model,
    plain,
    random_tokens,
    scoring,
    server,
)
from tests.support.engines import OWN_PROCESS

ROUTE = "/v1/completions"
IDS = list(range(10, 1035))
FATAL = {
    "logit_bias": ({"logit_bias": dict.fromkeys(IDS, 1.0)}, "the limit is 1024"),
    "allowed_token_ids": ({"allowed_token_ids": IDS}, "the limit is 1024"),
    "stop_token_ids": ({"stop_token_ids": IDS[:128], "min_tokens": 1}, "128"),
    "seed": ({"seed": 2**63 - 1, "n": 2, "temperature": 1}, "at n=2"),
}


@pytest.fixture(scope="module")
def running():
    flags = (
        FLAG,
        "--max-logprobs=-1",
        "--enable-prompt-tokens-details",
        "--dtype=float32",
    )
    with server(
        narrow_model(154_880), *flags, headroom=200 * MIB, policy=""
    ) as started:
        yield started


def set_server_policy(running, text):
    reloads = running.metric("admission_policy_reloads_total")
    running.policy_path.write_text(text)
    eventually(lambda: running.metric("admission_policy_reloads_total") > reloads)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", FATAL)
def test_a_parameter_that_would_end_the_engine_is_a_400(running, name, stream):
    options, limit = FATAL[name]
    reply = running.post(ROUTE, prompt="ab", stream=stream, **options)
    assert reply.status_code == 400
    assert name in reply.text
    assert limit in reply.text
    assert running.post(ROUTE, prompt="ab", max_tokens=1).is_success


def test_values_at_the_limits_are_served(running):
    for options in (
        {"logit_bias": dict.fromkeys(IDS[:1024], 1.0)},
        {"allowed_token_ids": IDS[:1024]},
        {"stop_token_ids": IDS[:127], "min_tokens": 1},
        {"seed": 2**63 - 2, "n": 2},
    ):
        assert running.post(ROUTE, prompt="ab", max_tokens=1, **options).is_success


def test_the_whole_vocabulary_is_refused_on_a_long_prompt_and_served_on_a_short(
    running,
):
    tokens = running.metric("vllm:prompt_tokens_total")
    body = {"prompt_logprobs": -1, "max_tokens": 1}
    reply = running.post(ROUTE, prompt=random_tokens(16_000), **body)
    assert reply.status_code == 400
    assert "GiB of host memory" in reply.text
    assert "is available" in reply.text

    set_server_policy(running, "memory: {host_budget: 256MiB}")
    # The API server reads the file when calls come.
    eventually(
        lambda: running.post(ROUTE, prompt=random_tokens(16_000), **body).text.count(
            "256 MiB"
        )
    )
    assert running.post(ROUTE, prompt=random_tokens(2048), **body).status_code == 400
    assert running.metric("vllm:prompt_tokens_total") == tokens
    reply = running.post(ROUTE, prompt=[20, 21], **body).raise_for_status()
    assert len(reply.json()["choices"][0]["prompt_logprobs"][1]) == 154_880


def test_cached_tokens_and_cached_rows_tell_the_truth(running):
    body = {
        "prompt": random_tokens(200, seed=5),
        "echo": True,
        "logprobs": 1,
        "max_tokens": 0,
    }
    rows = running.metric("admission_scored_rows_total", source="cache")
    first, second = (running.post(ROUTE, **body).json() for _ in range(2))
    assert first["choices"] == second["choices"]
    cached = [
        r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in (first, second)
    ]
    assert cached == [0, 192]
    assert running.metric("admission_scored_rows_total", source="cache") == rows + 199


def test_a_disconnect_frees_what_running_and_deferred_requests_held(running):
    set_server_policy(running, "scoring: {max_rows_per_step: 2}")
    prompts = [random_tokens(3000, seed=seed) for seed in (1, 2)]
    body = json.dumps({"prompt": prompts, "prompt_logprobs": 1})
    head = f"POST {ROUTE} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
    gauges = (
        "admission_deferred_requests",
        "admission_host_bytes",
        "vllm:num_requests_running",
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(running.url).port)) as client:
        client.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: all(map(running.metric, gauges)))
    eventually(lambda: not any(map(running.metric, gauges)))


@pytest.mark.slow
def test_a_client_that_stops_reading_is_disconnected_for_one_that_waits(running):
    set_server_policy(running, "memory: {host_budget: 200MiB}")
    body = {"prompt": [20, 21, 22, 23], "prompt_logprobs": -1, "max_tokens": 1}
    too_large = body | {"prompt": random_tokens(16_000)}
    eventually(lambda: "200 MiB" in running.post(ROUTE, **too_large).text)
    with httpx.stream("POST", running.url + ROUTE, json=body, timeout=60) as stalled:
        held_bytes = running.metric("admission_host_bytes")
        assert running.post(ROUTE, prompt=[5, 6], prompt_logprobs=1).is_success
        assert "disconnecting" not in running.log
        # Fits the budget, but not beside the first.
        prompts = [body["prompt"]] * int(200 * MIB // held_bytes)
        assert running.post(ROUTE, **body | {"prompt": prompts}).is_success
        assert "disconnecting a client" in running.log
        with pytest.raises(httpx.RemoteProtocolError):
            stalled.read()
    assert "Traceback" not in running.log


@pytest.mark.slow
def test_host_memory_levels_off_over_large_answers():
    with server(
        narrow_model(32_000), FLAG, "--dtype=float32", headroom=128 * MIB
    ) as running:
        body = {"prompt": random_tokens(8192), "echo": True, "max_tokens": 1}
        sizes = []
        for top_k in [2] + [20] * 10:
            reply = running.post(ROUTE, logprobs=top_k, **body).raise_for_status()
            assert len(reply.json()["choices"][0]["logprobs"]["tokens"]) == 8193
            sizes.append(psutil.Process(running.pid).memory_info().rss)
    assert sizes[-1] < sizes[3] + 16 * MIB


@pytest.mark.slow
def test_streams_and_chat_read_as_stock_s(models):
    messages = [{"role": "user", "content": "héllo 世界 " * 20}]
    calls = [
        ("/v1/chat/completions", {"messages": messages, "prompt_logprobs": 2}),
        (
            "/v1/chat/completions",
            {"messages": messages, "logprobs": True, "stream": True},
        ),
        (
            ROUTE,
            {"prompt": "héllo 世界 " * 20, "echo": True, "logprobs": 2, "stream": True},
        ),
    ]

    def choices(running):
        for route, body in calls:
            text = running.post(route, max_tokens=1, temperature=0, **body).text
            for line in (
                text.replace("data: [DONE]", "").replace("data: ", "").split("\n\n")
            ):
                if line.strip():
                    reply = json.loads(
                        line,
                        parse_float=lambda x: (
                            pytest.approx(float(x), abs=1e-4) if stock else float(x)
                        ),
                    )
                    yield reply["choices"], reply.get("prompt_logprobs")

    answers = []
    for stock in (True, False):
        with server(
            models("llama"), "--dtype=float32", *[FLAG] * (not stock)
        ) as running:
            answers.append(list(choices(running)))
    assert len(answers[0]) >= 4
    assert answers[1] == answers[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", FATAL)
def test_those_parameters_do_end_stock(models, name):
    with engine(models("llama"), env=OWN_PROCESS) as llm:
        params = scoring(None, max_tokens=2, **FATAL[name][0])
        with pytest.raises(EngineDeadError):
            generate(llm, [[5]], params)


def test_offline_refusals_are_exceptions_and_nothing_waits_for_host_memory(models):
    policy = "memory: {host_budget: 1KiB, budget: 2MiB}"
    with engine(
        narrow_model(154_880), policy=policy, max_logprobs=-1, env=OWN_PROCESS
    ) as llm:
        for params, cause in [
            (plain(2**31), "max_tokens"),
            (plain(1, seed=2**63), "seed"),
            (plain(1, logit_bias={5: float("nan")}), "NaN"),
            (scoring(-1), "device memory"),
        ]:
            with pytest.raises(VLLMValidationError, match=cause):
                generate(llm, [[5, 6]], params)
        with pytest.raises(VLLMValidationError, match="host memory"):
            generate(llm, [random_tokens(16_000)], scoring(-1))
        assert metric(llm, "scored_rows_total") == 0
        outputs = generate(
            llm, [random_tokens(9, seed=seed) for seed in range(8)], scoring(5)
        )
        assert [len(output.prompt_logprobs) for output in outputs] == [9] * 8
        assert metric(llm, "host_bytes") == 0
