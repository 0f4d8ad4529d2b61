"""The gate in vLLM's real app, on a core that answers only when told to."""

import asyncio
import json

import pytest
from vllm import SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMValidationError
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from admission.cost.host import host_bytes
from admission.engine.frontend.front_end import front_ends

ROUTE = "/v1/completions"
BUDGET = "memory: {host_budget: 4MiB}\n"
PROMPT = list(range(300, 1100))
LARGE = {"prompt": PROMPT, "prompt_logprobs": 30, "max_tokens": 1}  # over half of it
SMALL = LARGE | {"prompt": PROMPT[:10]}
CHAT = {"messages": [{"role": "user", "content": "ab " * 300}], "max_tokens": 1}
WIDE = {"logprobs": True, "top_logprobs": 2000}
RESPONSE = {"input": "ab", "max_output_tokens": 9}
WIDE_RESPONSE = RESPONSE | {
    "include": ["message.output_text.logprobs"],
    "top_logprobs": 2000,
    "ignore_eos": True,
}
HUGE = LARGE | {"prompt_logprobs": -1}


@pytest.fixture(scope="module")
def shared(serve):
    return serve(BUDGET, "--scheduling-policy=priority")


@pytest.fixture
def server(shared):
    shared.core.answers_at_once = False
    shared.core.added.clear()
    shared.core.aborted.clear()
    yield shared
    assert (gate(shared).held_bytes, gate(shared).waiting) == (0, [])
    assert not shared.engine.output_processor.request_states


def gate(server):
    return front_ends[server.engine.input_processor].gate


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def start(server, body, path=ROUTE, **options):
    """A call in progress, once it has reached the engine or the gate's queue."""

    def arrivals():
        return len(server.core.added) + len(gate(server).waiting)

    before = arrivals()
    task = asyncio.create_task(server.call(path, body, **options))
    await until(lambda: arrivals() > before or task.done())
    return task


async def finish(server, *tasks):
    server.core.answers_at_once = True
    for request in server.core.added:
        server.core.answer(request)
    return [reply.status for reply in await asyncio.gather(*tasks)]


async def edit_policy(server, text):
    front = front_ends[server.engine.input_processor]
    old = front.gate.policy
    front.gate.policy_source.path.write_text(text)
    await until(lambda: front.gate.policy is not old)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (ROUTE, HUGE),
        (ROUTE, LARGE | {"n": 2}),
        (ROUTE, LARGE | {"prompt": [PROMPT, PROMPT]}),
        (ROUTE, {"prompt": PROMPT, "echo": True, "logprobs": 50}),
        (ROUTE, {"prompt": PROMPT, "echo": True, "logprobs": 150, "stream": True}),
        (ROUTE, {"prompt": [5], "logprobs": -1, "max_tokens": 50, "ignore_eos": True}),
        ("/v1/chat/completions", CHAT | {"prompt_logprobs": -1}),
        ("/v1/chat/completions", CHAT | WIDE | {"n": 30}),
        ("/v1/chat/completions", CHAT | WIDE | {"n": 300, "stream": True}),
        ("/v1/responses", WIDE_RESPONSE),
        ("/v1/responses", WIDE_RESPONSE | {"stream": True}),
        ("/v1/chat/completions/batch", WIDE | {"messages": [CHAT["messages"]] * 30}),
        (
            "/inference/v1/generate",
            {
                "token_ids": PROMPT,
                "sampling_params": {"prompt_logprob_token_ids": [[5] * 400] * 799},
            },
        ),
        (
            "/inference/v1/generate",
            {"token_ids": PROMPT, "sampling_params": {"prompt_logprobs": -1}},
        ),
    ],
)
def test_a_call_over_the_budget_never_reaches_the_engine(run, server, path, body):
    reply = run(server.call(path, body))
    assert reply.status == 400
    message = json.loads(reply.body)["error"]["message"]
    assert message.startswith("vllm-admission: ")
    assert "4 MiB is available" in message
    assert not server.core.added


def test_lists_of_prompts_go_in_whole_so_they_cannot_deadlock(run, server):
    async def scenario():
        body = LARGE | {"prompt": [PROMPT[:200]] * 4}
        calls = [await start(server, body) for _ in range(5)]
        assert (len(server.core.added), len(gate(server).waiting)) == (4, 4)
        return await finish(server, *calls)

    assert run(scenario()) == [200] * 5


def test_small_and_plain_calls_pass_a_waiting_one(run, server):
    async def scenario():
        plain = {"prompt": PROMPT[:5], "max_tokens": 1}
        calls = [await start(server, body) for body in (LARGE, LARGE, SMALL, plain)]
        assert [len(r.prompt_token_ids) for r in server.core.added] == [800, 10, 5]
        return await finish(server, *calls)

    assert run(scenario()) == [200] * 4


def test_priority_orders_the_waiters(run, server):
    async def scenario():
        calls = [await start(server, LARGE | {"priority": p}) for p in (0, 5, -5)]
        server.core.answer(server.core.added.pop())
        await until(lambda: server.core.added)
        assert server.core.added[0].priority == -5
        return await finish(server, *calls)

    assert run(scenario()) == [200] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_a_waiting_and_a_running_call(run, server, stream):
    async def scenario():
        top_k = 70 if stream else 20  # over half of the budget
        body = {"prompt": PROMPT, "echo": True, "logprobs": top_k, "stream": stream}
        gone = [asyncio.Event(), asyncio.Event()]
        running, waiting = [await start(server, body, gone=event) for event in gone]
        assert gate(server).waiting
        gone[1].set()
        await waiting
        assert not gate(server).waiting
        gone[0].set()
        await running
        await until(lambda: server.core.aborted)
        assert len(server.core.added) == 1

    run(scenario())


def test_bytes_are_held_until_the_client_has_read_them(run, server):
    held = []

    async def read(piece):
        held.append(gate(server).held_bytes)

    server.core.answers_at_once = True
    run(server.call(ROUTE, LARGE | {"prompt": PROMPT + PROMPT[:300]}, read=read))
    assert len(held) > 1
    assert len(set(held)) == 1
    assert held[0] >= host_bytes(1099, 20, http=True)


def test_a_generation_is_not_charged_for_tokens_that_it_may_never_make(run, server):
    async def scenario():
        body = {"prompt": [[5, 6]] * 300, "logprobs": 20, "max_tokens": 256}
        calls = [await start(server, each) for each in (LARGE, body, SMALL)]
        await until(lambda: len(server.core.added) == 302)
        for request in server.core.added:
            request.sampling_params.max_tokens = 1  # as if each met its stop at once
        return await finish(server, *calls)

    assert run(scenario()) == [200] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_has_stopped_gives_way_to_a_call_that_waits(
    run, server, monkeypatch, stream
):
    monkeypatch.setattr("admission.controller.host_gate.STALL_SECONDS", 0.05)
    server.core.answers_at_once = True

    async def scenario():
        stuck = asyncio.Event()

        async def never_read(piece):
            stuck.set()
            await asyncio.Event().wait()

        top_k = 70 if stream else 20  # over half of the budget
        body = {"prompt": PROMPT, "echo": True, "logprobs": top_k, "stream": stream}
        stalled = asyncio.create_task(server.call(ROUTE, body, read=never_read))
        await stuck.wait()
        await asyncio.sleep(0.2)
        assert (await server.call(ROUTE, SMALL)).status == 200
        assert not stalled.done()  # it is in nobody's way

        waiter = await start(server, LARGE)
        gauges = (await server.call("/metrics")).body.decode().splitlines()
        assert any(
            line.startswith("admission_waiting_calls") and line.endswith(" 1.0")
            for line in gauges
        )
        assert (await waiter).status == 200
        assert stalled.done()
        await stalled

    run(scenario())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
def test_a_nan_is_the_server_s_fault_and_names_its_prompt(
    run, server, monkeypatch, stream, echo
):
    scores = server.core.scores

    def spoiled(targets, top_k):
        ids, logprobs, ranks = scores(targets, top_k)
        logprobs[ids[:, 0] == 666] = float("nan")
        return ids, logprobs, ranks

    monkeypatch.setattr(server.core, "scores", spoiled)
    server.core.answers_at_once = True
    # The synthetic core generates its prompt's first token.
    prompts = [[5, 6, 7], [5, 666, 7] if echo else [666, 6, 7]]
    body = {"prompt": prompts, "logprobs": 1, "max_tokens": 1}
    reply = run(server.call(ROUTE, body | {"echo": echo, "stream": stream}))
    assert reply.status == (200 if stream else 500)
    assert b"NaN scores for prompt 1." in reply.body
    assert b'"code":500' in reply.body.replace(b" ", b"")


def test_an_edited_max_wait_turns_a_waiter_into_a_503(run, server):
    async def scenario():
        running, waiting = await start(server, LARGE), await start(server, LARGE)
        await edit_policy(server, BUDGET + "queue: {max_wait: 0.5}")
        assert b"queue.max_wait" in (await waiting).body
        # Back to waiting without a limit, for the other tests.
        front = front_ends[server.engine.input_processor]
        front.gate.policy_source.path.write_text(BUDGET)
        while front.gate.policy.queue.max_wait:
            front.gate.follow_policy()
            await asyncio.sleep(0.05)
        return await finish(server, running, waiting)

    assert run(scenario()) == [200, 503]


def test_a_generation_that_outgrows_the_budget_is_stopped(run, server):
    server.core.answers_at_once = True
    body = {"prompt": [5], "logprobs": 200, "max_tokens": 1000}
    assert run(server.call(ROUTE, body | {"max_tokens": 30})).status == 200
    reply = run(server.call(ROUTE, body))
    assert reply.status == 400
    assert b"host memory" in reply.body
    assert server.core.aborted


def test_a_scrape_shows_how_far_a_generation_has_grown(run, server, monkeypatch):
    exporter = front_ends[server.engine.input_processor].exporter

    async def scenario():
        call = await start(server, {"prompt": [5], "logprobs": 20, "max_tokens": 50})
        grown = 10 * gate(server).held_bytes
        with monkeypatch.context() as patch:
            patch.setattr(
                server.core, "is_behind", lambda: gate(server).held_bytes >= grown
            )
            await finish(server)
            await until(server.core.is_behind)
            await exporter.pull()
            assert exporter.metrics.read()["admission_host_bytes"] >= grown
        assert (await call).status == 200

    run(scenario())


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RequestError("validation_error", "vllm-admission: too large"), 400),
        (RequestError("wait_limit", "vllm-admission: busy", retryable=True), 503),
    ],
)
def test_the_scheduler_s_errors_reach_the_client(run, server, error, status):
    async def scenario():
        call = await start(server, SMALL | {"prompt": [PROMPT[:5]] * 2, "n": 2})
        failed = EngineCoreOutput(
            server.core.added[0].request_id,
            [],
            finish_reason=FinishReason.ERROR,
            error=error,
        )
        server.core.outputs.put_nowait(EngineCoreOutputs(outputs=[failed]))
        reply = await call
        await until(lambda: len(server.core.aborted) == 3)
        return reply

    reply = run(scenario())
    assert reply.status == status
    assert json.loads(reply.body)["error"]["message"] == error.message


def test_observing_changes_nothing_and_counts(run, serve, stock):
    server = serve("mode: observe\nmemory: {host_budget: 1MiB}")
    body = LARGE | {"logit_bias": dict.fromkeys(range(1025), 1)}
    replies = [json.loads(run(s.call(ROUTE, body)).body) for s in (server, stock)]
    assert replies[0]["choices"] == replies[1]["choices"]
    metrics = run(server.call("/metrics")).body.decode().splitlines()
    counted = [line for line in metrics if line.startswith("admission_refusals_total")]
    counted = [line for line in counted if line.endswith(" 1.0")]
    assert len(counted) == 2
    assert all('mode="observe"' in line for line in counted)


def test_a_response_s_stream_gets_a_400_for_a_fatal_parameter(run, server):
    body = RESPONSE | {"stream": True, "logit_bias": dict.fromkeys(range(1025), 1)}
    reply = run(server.call("/v1/responses", body))
    assert reply.status == 400
    assert json.loads(reply.body)["error"]["param"] == "logit_bias"


def test_a_response_s_first_events_do_not_wait_for_its_first_token(run, server):
    async def scenario():
        events = []

        async def read(piece):
            events.append(piece)

        call = await start(
            server, RESPONSE | {"stream": True}, "/v1/responses", read=read
        )
        assert b"response.created" in events[0]
        return await finish(server, call)

    assert run(scenario()) == [200]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (ROUTE, {"prompt": PROMPT, "echo": True, "logprobs": 70}),
        ("/v1/responses", WIDE_RESPONSE | {"top_logprobs": 150}),
    ],
)
def test_a_stream_that_has_waited_too_long_is_a_503(run, serve, path, body):
    server = serve(BUDGET + "queue: {max_wait: 0.1}")
    server.core.answers_at_once = False
    state = server.app.state
    state.enable_server_load_tracking, state.server_load_metrics = True, 0

    async def scenario():
        running = await start(server, LARGE)
        refused = await server.call(path, body | {"stream": True})
        assert "queue.max_wait" in json.loads(refused.body)["error"]["message"]
        return [refused.status, *await finish(server, running)]

    assert run(scenario()) == [503, 200]
    assert (state.server_load_metrics, gate(server).held_bytes) == (0, 0)


@pytest.mark.parametrize("form", ["text", "dict", "pieces"])
def test_a_text_is_charged_for_all_its_tokens(run, server, form):
    server.core.answers_at_once = form != "pieces"
    params = SamplingParams(max_tokens=1, prompt_logprobs=100)

    async def pieces(text):
        yield StreamingInput(text)

    async def generate(text):
        prompt = {"text": text, "dict": {"prompt": text}, "pieces": pieces(text)}[form]
        return [out async for out in server.engine.generate(prompt, params, "0")]

    with pytest.raises(VLLMValidationError, match="4 MiB is available"):
        run(generate("ab " * 600))
    if form != "pieces":
        assert run(generate("ab " * 9))[-1].prompt == "ab " * 9
