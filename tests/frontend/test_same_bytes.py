"""The plugin's responses against stock's, on the same made-up engine outputs."""

import asyncio
import functools
import json
import re
from unittest import mock

import numpy as np
import pytest
from fastapi import Request
from fastapi.responses import JSONResponse
from vllm import SamplingParams
from vllm.entrypoints.openai.completion import api_router as completion_router
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.sampling_params import RequestOutputKind

from admission.engine.frontend.results import completion_json, json_text
from admission.engine.frontend.results.logprob_arrays import Rows
from tests.frontend.conftest import awkward_scores

TEXT = 'He said "héllo" \\ to\t世界 🙂🙂, ไทย\x00\x7f\u2028 and \ufffd left.\n'
ROUTE = "/v1/completions"
ECHO = {"prompt": TEXT, "echo": True, "logprobs": 1, "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 20}
RESPONSE = {
    "input": TEXT,
    "max_output_tokens": 40,
    "include": ["message.output_text.logprobs"],
}
IDS = list(range(100, 400))
_UNIQUE = re.compile(
    rb'"(id|item_id|request_id|created|created_at|completed_at|system_fingerprint)"'
    rb':("[^"]*"|\d+)'
)
STREAMS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture(scope="module", autouse=True)
def _an_event_for_each_token(ours, stock):
    with (
        mock.patch.object(ours.core, "is_behind"),
        mock.patch.object(stock.core, "is_behind"),
    ):
        ours.keep_pace()
        stock.keep_pace()
        yield


def spy_on(owner, name):
    return mock.patch.object(
        owner, name, autospec=True, side_effect=getattr(owner, name)
    )


def distinct_scores(targets, top_k):
    ids, logprobs, ranks = awkward_scores(targets, top_k)
    return ids, -np.arange(logprobs.size, dtype=np.float32).reshape(ids.shape), ranks


def assert_same(run, ours, stock, path, body, *, written=True):
    """`written` means by the plugin, with no `Logprob` made for any entry."""
    expected = run(stock.call(path, body))
    with spy_on(json_text, "floats") as writing, spy_on(Rows, "objects") as unpacking:
        reply = run(ours.call(path, body))
    assert (reply.status, expected.status) == (200, 200), reply.body
    assert b'"error":{' not in expected.body
    assert _UNIQUE.sub(b"", reply.body) == _UNIQUE.sub(b"", expected.body)
    assert list(reply.headers) == list(expected.headers)
    assert int(reply.headers.get(b"content-length", len(reply.body))) == len(reply.body)
    assert (writing.called and not unpacking.called) == written


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"logprobs": 0},
        {"logprobs": 20, "max_tokens": 30},
        {"logprobs": 100, "prompt": TEXT * 5},  # several slices
        {"logprobs": -1, "prompt": "世界"},
        {"logprobs": 5, "max_tokens": 0},
        {"logprobs": 5, "n": 3, "seed": 1},
        {"logprobs": 5, "prompt": [TEXT, "a", TEXT[::-1]]},
        {"logprobs": 5, "prompt": [IDS, IDS[::-1]]},
        {"logprobs": 3, "prompt_logprobs": 9},
        {"logprobs": 0, "prompt_logprobs": 2},
        {"logprobs": 9, "prompt_logprobs": 3},
        {"logprobs": 2, "logprob_token_ids": [7, 8]},
        {"logprobs": 5, "return_tokens_as_token_ids": True},
        {"logprobs": 5, "return_token_ids": True},
        {"logprobs": 5, "truncate_prompt_tokens": 10},
        {"logprobs": None, "prompt_logprobs": 20},
        {"echo": False, "logprobs": 2, "prompt_logprobs": 0},
        {"echo": False, "logprobs": 100, "max_tokens": 60},
        {"prompt": [5], "max_tokens": 3},
    ],
    ids=lambda change: str(change)[:50],
)
def test_completions(run, ours, stock, change):
    assert_same(run, ours, stock, ROUTE, ECHO | change)


@pytest.mark.parametrize(
    "change",
    [
        {"logprobs": 20},
        {"logprobs": 5, "max_tokens": 0},
        {"logprobs": 100, "prompt": TEXT * 5, "max_tokens": 4},
        {"logprobs": 5, "max_tokens": 60},
        {"logprobs": 5, "max_tokens": 9, "return_tokens_as_token_ids": True},
        {"logprobs": 5, "max_tokens": 9, "return_token_ids": True},
        {"logprobs": 8, "max_tokens": 60, "echo": False, "stop": "世界"},
        {"logprobs": 100, "max_tokens": 60, "echo": False, "n": 2},
    ],
    ids=lambda change: str(change)[:50],
)
def test_streamed_completions(run, ours, stock, change):
    assert_same(run, ours, stock, ROUTE, ECHO | {"stream": True} | change)


def test_a_stream_whose_reader_is_behind(run, ours, stock):
    """vLLM then joins several tokens in one event."""
    body = ECHO | {"stream": True, "logprobs": 5, "max_tokens": 60}
    with (
        mock.patch.object(ours.core, "is_behind", return_value=False),
        mock.patch.object(stock.core, "is_behind", return_value=False),
    ):
        assert run(ours.call(ROUTE, body)).body.count(b"data: ") < 60
        assert_same(run, ours, stock, ROUTE, body)


@STREAMS
@pytest.mark.parametrize(
    "change",
    [
        {"top_logprobs": 8, "n": 2},
        {"top_logprobs": 100, "max_tokens": 60},
        {"top_logprobs": -1, "max_tokens": 3},
        {"top_logprobs": 9, "return_tokens_as_token_ids": True},
        {"logprob_token_ids": IDS[:10]},
    ],
    ids=str,
)
def test_chat(run, ours, stock, change, stream):
    body = CHAT | {"logprobs": True, "stream": stream} | change
    assert_same(run, ours, stock, "/v1/chat/completions", body)


@STREAMS
@pytest.mark.parametrize("top_k", [None, 0, 1])
def test_chat_with_few_entries(run, ours, stock, top_k, stream):
    body = CHAT | {"logprobs": True, "top_logprobs": top_k, "stream": stream}
    assert_same(run, ours, stock, "/v1/chat/completions", body, written=not stream)


@pytest.mark.parametrize("body", [ECHO, CHAT | {"logprobs": True, "top_logprobs": 5}])
def test_invocations(run, ours, stock, body):
    assert_same(run, ours, stock, "/invocations", body)


def test_beam_search(run, ours, stock):
    body = {"prompt": TEXT, "use_beam_search": True, "n": 2, "logprobs": 2}
    with (
        mock.patch.object(ours.core, "scores", distinct_scores),
        mock.patch.object(stock.core, "scores", distinct_scores),
    ):
        assert_same(run, ours, stock, ROUTE, body | {"max_tokens": 3}, written=False)


def test_an_infinite_logit_is_left_to_vllm(run, ours, stock):
    def scores(targets, top_k):
        ids, logprobs, ranks = distinct_scores(targets, top_k)
        if len(targets) == 3:  # the generated rows
            logprobs[:, -1] = np.inf
        return ids, logprobs, ranks

    body = ECHO | {"stream": True, "logprobs": 9, "max_tokens": 3}
    with (
        mock.patch.object(ours.core, "scores", scores),
        mock.patch.object(stock.core, "scores", scores),
    ):
        assert_same(run, ours, stock, ROUTE, body, written=False)


@pytest.mark.parametrize(
    "change",
    [{"prompt_logprobs": 20}, {"echo": True, "logprobs": True, "top_logprobs": 5}],
    ids=str,
)
def test_chat_with_prompt_logprobs(run, ours, stock, change):
    assert_same(run, ours, stock, "/v1/chat/completions", CHAT | change)


def test_batched_chat(run, ours, stock):
    body = CHAT | {"messages": [CHAT["messages"]] * 2}
    body |= {"logprobs": True, "top_logprobs": 5}
    assert_same(run, ours, stock, "/v1/chat/completions/batch", body)


@STREAMS
@pytest.mark.parametrize("top_k", [0, 20])
def test_responses(run, ours, stock, top_k, stream):
    body = RESPONSE | {"top_logprobs": top_k, "stream": stream}
    assert_same(run, ours, stock, "/v1/responses", body, written=False)


def test_a_stored_response_keeps_its_logprobs(run, ours):
    body = RESPONSE | {"top_logprobs": 3, "store": True}
    serving = ours.app.state.openai_serving_responses
    with mock.patch.object(serving, "enable_store", True):
        first = json.loads(run(ours.call("/v1/responses", body)).body)
        again = json.loads(run(ours.call(f"/v1/responses/{first['id']}")).body)
    assert again["output"] == first["output"]
    assert len(first["output"][0]["content"][0]["logprobs"]) == 40


@STREAMS
@pytest.mark.parametrize("mode", ["tokens", "text"])
@pytest.mark.parametrize(
    "params",
    [{"logprobs": 20}, {"logprobs": 8, "n": 2}, {"logprobs": 2, "prompt_logprobs": 1}],
    ids=str,
)
def test_token_route(run, ours, stock, params, mode, stream):
    body = {"token_ids": IDS, "sampling_params": {"max_tokens": 9, **params}}
    body |= {"output_mode": mode, "stream": stream}
    written = "prompt_logprobs" in params and not stream
    assert_same(run, ours, stock, "/inference/v1/generate", body, written=written)


@pytest.mark.parametrize(
    "params",
    [
        {"prompt_logprobs": 5, "logprobs": 2, "detokenize": False},
        {"prompt_logprobs": 5, "prompt_logprob_start": 7},
    ],
    ids=str,
)
def test_token_route_s_prompt_logprobs(run, ours, stock, params):
    body = {"token_ids": IDS, "sampling_params": {"max_tokens": 3, **params}}
    assert_same(run, ours, stock, "/inference/v1/generate", body)


def test_token_route_s_flat_prompt_logprobs(run, ours, stock):
    params = {"prompt_logprobs": 5, "prompt_logprob_start": 2, "flat_logprobs": True}
    body = {"token_ids": IDS, "sampling_params": {"max_tokens": 3, **params}}
    with (
        mock.patch.object(ours.core, "scores", distinct_scores),
        mock.patch.object(stock.core, "scores", distinct_scores),
    ):
        assert_same(run, ours, stock, "/inference/v1/generate", body)


def test_tokens_as_ids_by_the_server_s_flag(run, serve):
    flag = "--return-tokens-as-token-ids"
    ours, stock = (serve(policy, flag) for policy in ("", None))
    assert_same(run, ours, stock, ROUTE, ECHO)
    body = CHAT | {"logprobs": True, "top_logprobs": 3}
    assert_same(run, ours, stock, "/v1/chat/completions", body)


@pytest.mark.parametrize("replaced", ["route", "serving"])
def test_other_code_on_a_written_route_gets_real_logprobs(run, serve, replaced):
    """As an endpoint plugin's would."""
    seen = []

    class Serving(OpenAIServingCompletion):
        async def create_completion(self, *args):
            seen.append(await super().create_completion(*args))
            return seen[-1]

    @functools.wraps(completion_router.create_completion)
    async def endpoint(request: CompletionRequest, raw_request: Request):
        serving = raw_request.app.state.openai_serving_completion
        seen.append(await serving.create_completion(request, raw_request))
        return JSONResponse({})

    for server in serve(""), serve(None):
        if replaced == "route":
            server.app.add_api_route(ROUTE, endpoint, methods=["POST"])
            server.app.routes.insert(0, server.app.routes.pop())
        else:
            server.app.state.openai_serving_completion.__class__ = Serving
        assert run(server.call(ROUTE, ECHO | {"prompt_logprobs": 2})).status == 200
    assert seen[0].choices == seen[1].choices
    assert len(seen[0].choices[0].logprobs.tokens) > 20


def causal_scores(targets, top_k):
    """As from a model: a row depends only on the tokens up to its own."""
    rows = [
        [array[-1:] for array in awkward_scores(targets[:end], top_k)]
        for end in range(1, len(targets) + 1)
    ]
    return tuple(map(np.concatenate, zip(*rows, strict=True)))


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_prompts_share_are_written_once(run, ours, stock, seed):
    rng = np.random.default_rng(seed)
    text = ours.engine.renderer.tokenizer.encode("世界 🙂 ไทย")
    # Prompts that part inside a character, that end inside another, and twins.
    prompts = [text]
    while len(prompts) < 12:
        stem = prompts[rng.integers(len(prompts))]
        ending = rng.choice(text, rng.integers(4)).tolist()
        prompts.append(stem[: rng.integers(2, len(stem) + 2)] + ending)
    body = ECHO | {"prompt": prompts, "logprobs": 3, "max_tokens": 0}
    distinct = {tuple(p[:end]) for p in prompts for end in range(2, len(p) + 1)}

    with (
        mock.patch.object(ours.core, "scores", causal_scores),
        mock.patch.object(stock.core, "scores", causal_scores),
        spy_on(completion_json, "_columns") as columns,
        spy_on(completion_json, "_entries") as entries,
    ):
        assert_same(run, ours, stock, ROUTE, body)
    for spy in columns, entries:
        assert sum(len(call.args[0]) for call in spy.call_args_list) == len(distinct)


def test_prompts_with_equal_tokens_but_other_scores_share_nothing(run, ours, stock):
    body = ECHO | {"prompt": [IDS[:20], IDS[:21], IDS[:22]], "logprobs": 0}
    assert_same(run, ours, stock, ROUTE, body)


def test_without_a_tokenizer(run, serve):
    ours, stock = (serve(policy, "--skip-tokenizer-init") for policy in ("", None))
    body = {"prompt": IDS, "prompt_logprobs": 3, "max_tokens": 1}
    assert_same(run, ours, stock, ROUTE, body)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_logprobs": 1, "detokenize": False},
        {"prompt_logprobs": 20, "logprobs": 20},
        {"prompt_logprobs": 100, "logprobs": 100},
        {"prompt_logprobs": 5, "prompt_logprob_start": 9},
        {"prompt_logprobs": 5, "logprobs": 5, "flat_logprobs": True},
    ],
    ids=str,
)
def test_python_results(run, ours, stock, options):
    async def results(server):
        params = SamplingParams(
            max_tokens=40, output_kind=RequestOutputKind.FINAL_ONLY, **options
        )
        ids = server.engine.renderer.tokenizer.encode(TEXT)
        prompt = {"type": "token", "prompt_token_ids": ids}
        [output] = [out async for out in server.engine.generate(prompt, params, "0")]
        both = output.prompt_logprobs, output.outputs[0].logprobs
        # repr shows key order and the sign of a zero, which == does not.
        return [(type(rows), repr(list(rows or ()))) for rows in both]

    assert run(results(ours)) == run(results(stock))


def test_other_calls_are_answered_while_a_response_is_written(run, ours):
    async def health_checks_during_writing():
        body = ECHO | {"prompt": IDS * 13, "logprobs": 20}
        with mock.patch.object(
            completion_json, "_columns", wraps=completion_json._columns
        ) as spy:
            large = asyncio.create_task(ours.call(ROUTE, body))
            progress = set()
            while not large.done():
                assert (await ours.call("/health")).status == 200
                progress.add(spy.call_count)
                await asyncio.sleep(0)
        assert len(json.loads(large.result().body)["choices"][0]["prompt_logprobs"])
        return progress

    assert len(run(health_checks_during_writing())) > 3
