"""Scores as arrays in vLLM's real app, on made-up rows. tests/engine has real ones."""

import asyncio
import json
import re
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsTensors

import admission
from admission.engine.frontend.front_end import front_ends
from admission.engine.frontend.scores.arguments import MAX_SEQUENCES
from admission.engine.messages import tags_of

ROUTE = "/v1/prompt_scores"
PROMPTS = [[5, 6, 7, 8], [9], [10, 11, 12]]
SPOILED = 666
CHAT = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cd"}]


def after(context, *continuations):
    return {"context": context, "continuations": list(continuations)}


def answer(core, request):
    """Made-up rows that tell which target and given ids they were made for."""
    params, tags = request.sampling_params, tags_of(request.sampling_params)
    targets = np.array([*request.prompt_token_ids, tags.last_target], np.int32)
    targets = targets[params.prompt_logprob_start + 1 :, None]
    if tags.labels:
        targets = np.frombuffer(tags.labels, np.int32)[:, None]
    ids = torch.from_numpy(targets + np.arange(1 + params.prompt_logprobs))
    logprobs = torch.where(ids == SPOILED, torch.nan, -ids / tags.temperature)
    output = EngineCoreOutput(
        request.request_id, [0], finish_reason=FinishReason.LENGTH
    )
    output.new_prompt_logprobs_tensors = LogprobsTensors(ids, logprobs, ids[:, 0] + 1)
    extra = [targets / 2] * tags.entropy
    if tags.num_given:
        given = np.frombuffer(tags.given_ids, np.int32).reshape(-1, tags.num_given)
        extra.insert(0, -np.broadcast_to(given, (len(targets), tags.num_given)))
    if extra:
        output.prompt_token_id_logprobs = torch.from_numpy(np.hstack(extra)).float()
    core.outputs.put_nowait(EngineCoreOutputs(outputs=[output]))


@pytest.fixture(scope="module")
def shared(serve):
    built = serve(
        "memory: {host_budget: 64MiB}",
        "--max-logprobs=100",
        "--max-model-len=512",
        "--scheduling-policy=priority",
    )
    built.core.answer = lambda request: answer(built.core, request)
    return built


@pytest.fixture
def server(shared):
    shared.core.answers_at_once = True
    shared.core.added.clear()
    shared.core.aborted.clear()
    yield shared
    assert front_ends[shared.engine.input_processor].gate.held_bytes == 0
    assert not shared.engine.output_processor.request_states


@pytest.fixture
def score(run, server):
    """Through the route and through `AsyncLLM`, which must agree."""

    def both(prompts, **options):
        reply = run(server.call(ROUTE, {"prompts": prompts, **options}))
        assert reply.status == 200, reply.body
        assert int(reply.headers[b"content-length"]) == len(reply.body)
        scores = safetensors.numpy.load(reply.body)
        direct = run(admission.prompt_scores_async(server.engine, prompts, **options))
        np.testing.assert_equal(scores, direct)
        return scores

    return both


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_each_prompt_s_rows_are_in_their_place(score):
    scores = score(
        PROMPTS, start=[2, 1, 1], top_k=1, given_ids=[3, 4], temperature=2, entropy=True
    )
    ids = [[7, 8], [8, 9], [11, 12], [12, 13]]
    assert {name: (a.dtype.name, a.tolist()) for name, a in scores.items()} == {
        "offsets": ("int64", [0, 2, 2, 4]),
        "prompt_index": ("int32", [0, 1, 2]),
        "sums": ("float64", [-7.5, 0, -11.5]),
        "positions": ("int32", [2, 3, 1, 2]),
        "token_ids": ("int32", ids),
        "logprobs": ("float32", (np.array(ids) / -2).tolist()),
        "ranks": ("int32", [8, 9, 12, 13]),
        "given_logprobs": ("float32", [[-3, -4]] * 4),
        "entropy": ("float32", [3.5, 4, 5.5, 6]),
    }


def test_given_ids_may_differ_by_row_and_come_as_arrays(run, server, score):
    tables = [[[1], [2], [3]], [], [[4], [5]]]
    scores = score(PROMPTS, given_ids=tables)
    assert scores["given_logprobs"].tolist() == [[-1], [-2], [-3], [-4], [-5]]
    assert "entropy" not in scores
    from_arrays = admission.prompt_scores_async(
        server.engine,
        [np.array(PROMPTS[0]), torch.tensor(PROMPTS[1]), list(np.array(PROMPTS[2]))],
        start=np.ones(3, int),
        given_ids=[torch.tensor(tables[0]), np.empty((0, 1), int), np.array(tables[2])],
    )
    np.testing.assert_equal(run(from_arrays), scores)


def test_texts_a_full_window_and_nothing_at_all(server, score):
    ids = server.engine.renderer.tokenizer.encode("héllo there")
    np.testing.assert_equal(score(["héllo there"]), score([ids]))
    assert score([[7] * 512], start=511)["ranks"].tolist() == [8]
    assert score([], top_k=3)["logprobs"].shape == (0, 4)
    assert score([[5, 6]], start=2)["offsets"].tolist() == [0, 0]


def test_spans_leave_out_their_gaps_and_keep_their_given_ids(score):
    item = {"token_ids": list(range(20, 30)), "spans": [[1, 3], [5, 5], [7, 8]]}
    scores = score([item], given_ids=[[[1], [2], [3]]])
    assert scores["positions"].tolist() == [1, 2, 7]
    assert scores["token_ids"].tolist() == [[21], [22], [27]]
    assert scores["given_logprobs"].tolist() == [[-1], [-2], [-3]]
    assert scores["sums"].tolist() == [-70]


def test_labels_are_one_request_whatever_max_logprobs_is(run, server):
    server.core.answers_at_once = False
    ends = [[label] for label in range(700, 1700)]
    ends.insert(3, [8, 9])

    async def scenario():
        call = admission.prompt_scores_async(server.engine, [after([5, 6], *ends)])
        call = asyncio.create_task(call)
        await until(lambda: len(server.core.added) == 2)
        for request in server.core.added:
            server.core.answer(request)
        return await call

    scores = run(scenario())
    assert [r.prompt_token_ids for r in server.core.added] == [[5, 6], [5, 6, 8]]
    assert scores["sums"].tolist() == [-sum(end) for end in ends]
    assert scores["positions"].tolist() == [2] * 4 + [3] + [2] * 997


def test_a_skipped_sequence_loses_nothing_else(run, server):
    prompts = [
        [5, SPOILED, 7],
        [5, 6],
        7,
        after([5], [6], [], [7, 8]),
        after([], [5], [6]),
    ]
    reply = run(server.call(ROUTE, {"prompts": prompts, "on_error": "skip"}))
    scores = run(admission.prompt_scores_async(server.engine, prompts, on_error="skip"))
    errors = scores.pop("errors")
    np.testing.assert_equal(safetensors.numpy.load(reply.body), scores)
    header, _ = json.JSONDecoder().raw_decode(reply.body[8:].decode("latin-1"))
    assert header["__metadata__"] == {"errors": json.dumps(errors)}

    assert list(errors) == [0, 2, 4, 6, 7]
    assert "NaN" in errors[0] and "has 0 tokens" in errors[7]
    nan = np.nan
    np.testing.assert_equal(scores["sums"], [nan, -6, nan, -6, nan, -15, nan, nan])
    assert scores["offsets"].tolist() == [0, 0, 1, 1, 2, 2, 4, 4, 4]
    assert scores["prompt_index"].tolist() == [0, 1, 2, 3, 3, 3, 4, 4]
    assert scores["token_ids"][:, 0].tolist() == [6, 6, 7, 8]


def test_hidden_states_are_not_served_unless_the_policy_says_so(run, server):
    reply = run(server.call(ROUTE, {"prompts": PROMPTS, "hidden_states": True}))
    assert reply.status == 400
    assert b"scoring.serve_hidden_states" in reply.body


def test_continuations_count_towards_the_limit(run, server):
    prompts = [after([5], *[[6]] * (MAX_SEQUENCES + 1))]
    assert b"262,145 sequences" in run(server.call(ROUTE, {"prompts": prompts})).body


def test_the_response_is_no_larger_than_its_arrays(run, server):
    reply = run(server.call(ROUTE, {"prompts": [[7] * 500] * 8, "top_k": 100}))
    scores = safetensors.numpy.load(reply.body)
    assert (scores["token_ids"] == 7 + np.arange(101)).all()
    assert len(reply.body) < 1.001 * sum(array.nbytes for array in scores.values())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"start": [1, 2, 1]}, "start for prompt 1 must be 1 to 1"),
        ({"start": 0}, "start for prompt 0"),
        ({"start": [1]}, "start has 1 entries for 3 prompts"),
        ({"prompts": [[5], []]}, "prompt 1 of prompts has 0 tokens"),
        ({"prompts": [[5], [5] * 513]}, "prompt 1 of prompts has 513 tokens"),
        ({"prompts": ["a", "ab " * 600]}, "prompt 1 of prompts cannot be read"),
        ({"prompts": [[5], [5, 10**6]]}, "prompt 1 of prompts must hold only token"),
        ({"prompts": [[5], [5, 2**40]]}, "prompt 1 of prompts must hold only token"),
        ({"prompts": [[5], [5, 1.5]]}, "prompt 1 of prompts must hold only token"),
        ({"prompts": [5, 6]}, "prompt 0 of prompts must be a text or a list"),
        ({"prompts": "text"}, "prompts"),
        ({"given_ids": [3, -1]}, "given_ids must hold only token ids"),
        ({"given_ids": []}, "given_ids must be a list"),
        ({"given_ids": [3] * 101}, "given_ids asks for 101 ids a row"),
        ({"given_ids": [[[1]] * 3, []]}, "given_ids has 2 tables for 3 prompts"),
        ({"given_ids": [[[1]] * 3, [], [[1]]]}, "for prompt 2 must have 2 rows"),
        ({"given_ids": [[[1]] * 3, [], [[1], [1, 2]]]}, "for prompt 2 is ragged"),
        ({"given_ids": [[[1]] * 3, [], [[1, 2]] * 2]}, "for prompt 2 is ragged"),
        ({"given_ids": [[1, 2, 3], [], [1, 2]]}, "for prompt 0 is ragged"),
        ({"given_ids": [[[1]] * 3, [], [["a"]] * 2]}, "for prompt 2 must hold only"),
        ({"temperature": 0}, "temperature must be"),
        ({"top_k": 101}, "top_k asks for 101 ids a row; --max-logprobs allows 100"),
        ({"top_k": -1}, "top_k must be"),
        ({"top_k": 1.5}, "top_k"),
        ({"entropy": "yes"}, "entropy"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"prompts": ["ab cd"], "start": 2}, 'start for prompt 0 counts .*"context"'),
        ({"prompts": ["ab"], "start": 2, "on_error": "skip"}, "only for lists of ids"),
        ({"prompts": [{"text": "a"}]}, "prompt 0 .* the keys"),
        ({"prompts": [after("a", "b") | {"start": 1}]}, "prompt 0 .* the keys"),
        ({"prompts": [after("a")]}, "has no continuations"),
        ({"prompts": [after("a", " b", "")]}, "continuation 1 with no tokens"),
        ({"prompts": [after([5], [6], [])]}, "continuation 1 with no tokens"),
        ({"prompts": [after("", "a")]}, "continuation 0 with no token before"),
        ({"prompts": [after("a", [5])]}, "all texts or all ids"),
        ({"prompts": [after([5] * 510, [6] * 3)]}, "has 513 tokens"),
        ({"prompts": [{"token_ids": [5, 6], "spans": [[0, 1]]}]}, "needs spans"),
        ({"prompts": [{"token_ids": [5, 6], "spans": [[1, 3]]}]}, "needs spans"),
        ({"prompts": [{"token_ids": [5, 6], "spans": [[1, 2]] * 2}]}, "needs spans"),
        ({"prompts": [{"token_ids": [5, 6], "spans": [1, 2]}]}, "needs spans"),
        ({"prompts": [{"messages": "hi"}]}, "needs messages"),
        ({"prompts": [{"messages": CHAT[:1]}]}, "no assistant's turn"),
        ({"prompts": [{"messages": CHAT[1:]}]}, "for certain .* speaks first"),
        (
            {
                "prompts": [{"messages": CHAT}],
                "chat_template_kwargs": {"chat_template": "x"},
            },
            "chat.template",
        ),
        ({"prompts": [[5] * 512] * 99, "top_k": 100}, "top_k .* 64 MiB is available"),
    ],
)
def test_bad_input_is_named_and_never_reaches_the_engine(run, server, options, words):
    server.core.answers_at_once = False
    arguments = {"prompts": PROMPTS} | options
    with pytest.raises(ValueError, match=words):
        run(admission.prompt_scores_async(server.engine, **arguments))
    reply = run(server.call(ROUTE, arguments))
    assert reply.status == 400
    with pytest.raises(ValueError, match=words):
        raise ValueError(json.loads(reply.body)["error"]["message"])
    assert not server.core.added


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"prompts": [[5, 6]], "topk": 1}', 400, b"unknown field `topk`"),
        (b'{"prompts": [[5, 6]], "temperature": NaN}', 400, b"temperature"),
        (b'{"prompts": [[5, 6]], "cache_salt": ""}', 400, b"cache_salt"),
        (b'{"prompts": ' + b"[" * 10**5, 400, b"cannot read"),
        (b"{}", 400, b"prompts"),
        (b'{"prompts": [[5, 6]], "model": "other"}', 404, b"other"),
        (b'{"prompts": [[5, 6], [5, 666]]}', 500, b"NaN scores for prompt 1."),
    ],
    ids=range(7),
)
def test_the_route_s_errors_are_json(run, server, body, status, words):
    reply = run(server.call(ROUTE, body))
    assert reply.status == json.loads(reply.body)["error"]["code"] == status
    assert words in reply.body


def test_requests_carry_the_call_s_options_and_end_when_the_client_leaves(run, server):
    server.core.answers_at_once = False

    async def scenario():
        gone = asyncio.Event()
        body = {"prompts": PROMPTS, "priority": 3, "cache_salt": "s", "user": "ann"}
        call = asyncio.create_task(server.call(ROUTE, body, gone=gone))
        await until(lambda: len(server.core.added) == 2)
        assert front_ends[server.engine.input_processor].gate.held_bytes
        gone.set()
        await call
        await until(lambda: len(server.core.aborted) == 2)

    run(scenario())
    assert [(r.priority, r.cache_salt) for r in server.core.added] == [(3, "s")] * 2
    first, second = (tags_of(r.sampling_params) for r in server.core.added)
    assert (first.call, first.user) == (second.call, second.user)
    assert first.user


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RequestError("validation_error", "vllm-admission: too large"), 400),
        (RequestError("wait_limit", "vllm-admission: busy", retryable=True), 503),
        (None, 503),
    ],
)
def test_a_prompt_that_the_engine_drops_fails_the_call(run, server, error, status):
    server.core.answers_at_once = False

    async def scenario():
        call = asyncio.create_task(server.call(ROUTE, {"prompts": PROMPTS}))
        await until(lambda: len(server.core.added) == 2)
        served, dropped = server.core.added
        reason = FinishReason.ERROR if error else FinishReason.ABORT
        end = EngineCoreOutput(
            dropped.request_id, [], finish_reason=reason, error=error
        )
        server.core.outputs.put_nowait(EngineCoreOutputs(outputs=[end]))
        server.core.answer(served)
        return await call

    reply = run(scenario())
    assert reply.status == status
    assert b"prompt 2" in reply.body


def test_an_engine_that_cannot_score_says_why(run, serve, stock):
    with pytest.raises(ValueError, match="off in this engine"):
        run(admission.prompt_scores_async(stock.engine, PROMPTS))
    reply = run(serve("mode: observe").call(ROUTE, {"prompts": PROMPTS}))
    assert reply.status == 400
    assert b"observe mode" in reply.body


def test_the_api_key_guards_the_route_and_the_docs_list_it(run, serve, server):
    assert run(serve("", "--api-key=k").call(ROUTE, {"prompts": []})).status == 401
    route = json.loads(run(server.call("/openapi.json")).body)["paths"][ROUTE]["post"]
    schema = route["requestBody"]["content"]["application/json"]["schema"]
    assert {"prompts", "start", "given_ids", "user"} <= schema["properties"].keys()


def test_a_rank_that_is_out_of_range_is_not_blamed_on_a_prompt(run, server):
    headers = [(b"x-data-parallel-rank", b"3")]
    reply = run(server.call(ROUTE, {"prompts": PROMPTS}, headers=headers))
    assert reply.status == 400
    assert b"data_parallel_rank 3 is out of range" in reply.body
    assert b"prompt" not in reply.body


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (
            MAX_SEQUENCES + 1,
            "prompts has 262,145 items; the limit for a call is 262,144",
        ),
        (100_000, "prompts cannot be served: .* 64 MiB is available"),
    ],
)
def test_many_short_prompts_are_refused_as_such(run, server, count, words):
    server.core.answers_at_once = False
    reply = run(server.call(ROUTE, {"prompts": [[5, 6]] * count}))
    assert reply.status == 400
    assert re.search(words, reply.body.decode())
    assert not server.core.added


@pytest.mark.parametrize(("count", "length"), [(3000, 2), (300, 500)])
def test_a_call_s_prompts_stay_within_its_charge(
    run, server, monkeypatch, count, length
):
    monkeypatch.setattr(
        "admission.engine.frontend.scores.plan.MAX_REQUESTS_IN_FLIGHT", 256
    )
    gate, charged = front_ends[server.engine.input_processor].gate, []
    states, in_flight = server.engine.output_processor.request_states, []
    prompts = [[300 + number % 300] * length for number in range(count)]
    body = json.dumps({"prompts": prompts, "start": length - 1}).encode()
    server.core.answers_at_once = False

    async def answer_late():
        call = asyncio.create_task(server.call(ROUTE, body))
        while not call.done():
            added = len(server.core.added)
            await asyncio.sleep(0.01)
            if added == len(server.core.added):
                charged.append(gate.held_bytes)
                in_flight.append(len(states))
                while server.core.added:
                    server.core.answer(server.core.added.pop(0))
        return call.result()

    run(server.call(ROUTE, {"prompts": []}))
    tracemalloc.start()
    try:
        reply = run(answer_late())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    ids = safetensors.numpy.load(reply.body)["token_ids"]
    assert ids[:, 0].tolist() == [prompt[-1] for prompt in prompts]
    assert max(in_flight) == 256
    assert peak <= max(charged) <= 2 * peak
