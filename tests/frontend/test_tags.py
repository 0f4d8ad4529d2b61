"""What the scheduler is told about a request, seen at the engine core's door."""

import pytest
from vllm import SamplingParams

from admission.engine.frontend.call import Call, current_call
from admission.engine.frontend.gate.exchange import Exchange
from admission.engine.messages import Tags, tags_of

ROUTE = "/v1/completions"
PLAIN = {"prompt": [[5, 6, 7], [5, 6, 8]], "max_tokens": 1, "temperature": 0.5}
SCORING = PLAIN | {"prompt_logprobs": 1}


@pytest.fixture(scope="module")
def fair(serve):
    return serve("queue: {order: fair}\nscoring: {apply_temperature: true}")


@pytest.fixture
def sent(run, monkeypatch):
    """Runs a coroutine, and gives the params of the requests that it sent."""

    def watch(server, coroutine):
        seen, answer = [], server.core.answer
        with monkeypatch.context() as patch:
            patch.setattr(server.core, "answer", lambda r: (seen.append(r), answer(r)))
            run(coroutine)
        return [request.sampling_params for request in seen]

    return watch


@pytest.fixture
def post(sent):
    return lambda server, body, path=ROUTE: [
        tags_of(params) for params in sent(server, server.call(path, body))
    ]


def test_the_prompts_and_choices_of_a_call_share_an_id_that_no_client_sets(ours, post):
    body = SCORING | {"n": 2, "request_id": "a", "vllm_xargs": {"admission": "a"}}
    first, second = post(ours, body), post(ours, body)
    assert first == [Tags(call=first[0].call)] * 4
    assert len(first[0].call) == 32
    assert second[0].call != first[0].call


def test_a_plain_request_is_not_touched(ours, sent):
    params = sent(ours, ours.call(ROUTE, PLAIN | {"user": "ann", "logprobs": 1}))
    assert [each.extra_args or None for each in params] == [None, None]


def test_under_fair_order_plain_requests_name_their_call_and_user(fair, post):
    users = ("ann", "ann", "bob\ud800" * 9999, None)
    calls = [post(fair, PLAIN | {"user": user}) for user in users]
    assert all(first == second for first, second in calls)
    assert len({first.call for first, _ in calls}) == 4
    ann, ann_again, bob, nobody = (first.user for first, _ in calls)
    assert ann == ann_again != bob
    assert (len(bob), nobody) == (32, None)


@pytest.mark.parametrize(("asked", "applied"), [(0.5, 0.5), (0, 1.0)])
def test_temperature_applies_to_scores_if_the_policy_says_so(
    fair, post, asked, applied
):
    assert post(fair, SCORING | {"temperature": asked})[0].temperature == applied
    assert post(fair, PLAIN)[0].temperature == 1.0


def test_an_exchange_s_later_requests_are_another_call(ours, sent):
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)

    async def tool_loop():
        call = Call(Exchange({"path": ""}, None, None))
        current_call.set(call)
        for turn in "ab":
            prompt = {"type": "token", "prompt_token_ids": [5, 6, 7]}
            async for _ in ours.engine.generate(prompt, params, turn):
                pass
        call.close()

    first, second = map(tags_of, sent(ours, tool_loop()))
    assert first.call != second.call
    assert params.extra_args is None


def test_a_request_that_a_route_adds_by_itself_is_no_part_of_its_call(ours, sent):
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)

    async def tool_loop():
        with Call(Exchange({"path": ""}, None, None)).as_current():
            for turn in "ab":
                prompt = {"type": "token", "prompt_token_ids": [5, 6, 7]}
                await (await ours.engine.add_request(turn, prompt, params)).get()

    first, second = map(tags_of, sent(ours, tool_loop()))
    assert first.call != second.call
