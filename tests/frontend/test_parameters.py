"""Constraints that leave the sampler no token, and values that cannot be sent."""

import json

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from admission.engine.parameters import first_fault

ROUTE = "/v1/completions"


@pytest.mark.parametrize("stream", [False, True])
def test_allowed_ids_that_are_all_banned_are_a_400(run, ours, stream):
    (word,) = ours.engine.renderer.tokenizer.encode("a", add_special_tokens=False)
    eos = ours.engine.renderer.get_eos_token_id()

    def call(**options):
        body = {"prompt": [5], "max_tokens": 2, "stream": stream, **options}
        return run(ours.call(ROUTE, body))

    for options in (
        {"allowed_token_ids": [word], "bad_words": ["a"]},
        {"allowed_token_ids": [9], "stop_token_ids": [9], "min_tokens": 1},
        {"allowed_token_ids": [eos, word], "bad_words": ["a"], "min_tokens": 1},
    ):
        reply = call(**options)
        assert reply.status == 400
        assert json.loads(reply.body)["error"]["param"] == "allowed_token_ids"
        options["allowed_token_ids"].append(77)
        assert call(**options).status == 200


@pytest.mark.parametrize(
    ("options", "words", "refused"),
    [
        ({"logit_bias": {7: float("-inf")}}, [], True),
        ({"logit_bias": {7: -100}}, [], False),
        ({}, [[7, 7, 7]], True),
        ({}, [[8, 7]], False),
        ({"max_tokens": 2}, [[7, 7, 7]], False),
        ({"stop_token_ids": [7]}, [[7, 7]], False),
        ({"stop": "x"}, [[7, 7]], False),
        ({"allowed_token_ids": [7, 8]}, [[7, 7]], False),
        ({"allowed_token_ids": [7, 8]}, [[8], [7, 7]], True),
    ],
)
def test_only_a_certain_dead_end_is_refused(ours, options, words, refused):
    params = SamplingParams(**{"allowed_token_ids": [7]} | options)
    params._bad_words_token_ids = words
    assert (first_fault(params, 1, ours.engine.vllm_config) is not None) == refused


def test_a_value_that_the_engine_could_not_decode_is_refused_every_time(run, ours):
    async def generate(request_id="a", **options):
        params = SamplingParams(max_tokens=1, **options)
        prompt = {"type": "token", "prompt_token_ids": [5]}
        return [out async for out in ours.engine.generate(prompt, params, request_id)]

    for _ in range(2):
        assert run(generate(seed=1))[-1].finished
        with pytest.raises(VLLMValidationError, match="seed"):
            run(generate(seed=1.0))
        with pytest.raises(VLLMValidationError, match="could not read"):
            run(generate(request_id=7, seed=1))
