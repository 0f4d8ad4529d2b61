"""The plugin's responses against stock's, on the same made-up engine outputs."""

import asyncio
import json
import re
from unittest import mock

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from admission.engine.frontend import writer
from tests.frontend.conftest import awkward_scores

TEXT = 'He said "héllo" \\ to\t世界 🙂🙂, ไทย\x00\x7f\u2028 and \ufffd left.\n'
ROUTE = "/v1/completions"
ECHO = {"prompt": TEXT, "echo": True, "logprobs": 1, "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 20}
IDS = list(range(100, 400))
_UNIQUE = re.compile(rb'"(id|request_id|created|system_fingerprint)":("[^"]*"|\d+)')


def assert_same(run, ours, stock, path, body, *, written, status=200):
    expected = run(stock.call(path, body))
    with mock.patch.object(writer, "_elements", wraps=writer._elements) as spy:
        reply = run(ours.call(path, body))
    assert (reply.status, expected.status) == (status, status), reply.body
    assert _UNIQUE.sub(b"", reply.body) == _UNIQUE.sub(b"", expected.body)
    assert list(reply.headers) == list(expected.headers)
    assert int(reply.headers.get(b"content-length", len(reply.body))) == len(reply.body)
    assert spy.called == written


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
    ],
    ids=lambda change: str(change)[:50],
)
def test_completions(run, ours, stock, change):
    assert_same(run, ours, stock, ROUTE, ECHO | change, written=True)


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": [5]},
        {"echo": False, "logprobs": 20, "max_tokens": 60},
        {"stream": True, "logprobs": 20, "max_tokens": 1},
        {"stream": True, "logprobs": 5, "max_tokens": 60},
    ],
    ids=str,
)
def test_completions_that_vllm_dumps(run, ours, stock, change):
    assert_same(run, ours, stock, ROUTE, ECHO | change, written=False)


@pytest.mark.parametrize(
    ("change", "written"),
    [
        ({"prompt_logprobs": 20}, True),
        ({"echo": True, "logprobs": True, "top_logprobs": 5, "n": 2}, True),
        ({"logprobs": True, "top_logprobs": 20}, False),
        ({"logprobs": True, "top_logprobs": 20, "stream": True}, False),
    ],
    ids=str,
)
def test_chat(run, ours, stock, change, written):
    path = "/v1/chat/completions"
    assert_same(run, ours, stock, path, CHAT | change, written=written)


@pytest.mark.parametrize(
    ("params", "written"),
    [
        ({"prompt_logprobs": 1}, True),
        ({"prompt_logprobs": 5, "logprobs": 2, "detokenize": False}, True),
        ({"prompt_logprobs": 5, "prompt_logprob_start": 7}, True),
        ({"logprobs": 5}, False),
    ],
    ids=str,
)
def test_token_route(run, ours, stock, params, written):
    body = {"token_ids": IDS, "sampling_params": {"max_tokens": 3, **params}}
    assert_same(run, ours, stock, "/inference/v1/generate", body, written=written)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_json_cannot_hold_gets_stock_s_error(run, ours, stock, value):
    def scores(targets, top_k):
        ids, logprobs, ranks = awkward_scores(targets, top_k)
        logprobs[1:2] = value
        return ids, logprobs, ranks

    with (
        mock.patch.object(ours.core, "scores", scores),
        mock.patch.object(stock.core, "scores", scores),
    ):
        assert_same(run, ours, stock, ROUTE, ECHO, written=False, status=400)


def test_without_a_tokenizer(run, serve):
    ours, stock = (serve(policy, "--skip-tokenizer-init") for policy in ("", None))
    body = {"prompt": IDS, "prompt_logprobs": 3, "max_tokens": 1}
    assert_same(run, ours, stock, ROUTE, body, written=True)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_logprobs": 1, "detokenize": False},
        {"prompt_logprobs": 20, "logprobs": 20},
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
        with mock.patch.object(writer, "_elements", wraps=writer._elements) as spy:
            large = asyncio.create_task(ours.call(ROUTE, body))
            progress = set()
            while not large.done():
                assert (await ours.call("/health")).status == 200
                progress.add(spy.call_count)
                await asyncio.sleep(0)
        assert len(json.loads(large.result().body)["choices"][0]["prompt_logprobs"])
        return progress

    assert len(run(health_checks_during_writing())) > 3
