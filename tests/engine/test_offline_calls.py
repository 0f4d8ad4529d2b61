"""What the front end does for a batch that is sent through `LLM`."""

import pytest
from vllm.exceptions import VLLMValidationError

import admission
from admission.engine.frontend.front_end import front_ends
from admission.engine.messages import tags_of
from tests.support import MIB, core_of, generate, guarded, random_tokens, scoring

PROMPTS = [random_tokens(250, seed=seed) for seed in range(8)]


@pytest.fixture(scope="module")
def llm(models):
    with guarded(models("llama"), max_logprobs=1024) as started:
        yield started


def test_a_batch_is_one_call_and_the_user_s_params_are_left_alone(llm, monkeypatch):
    seen, core = [], core_of(llm)
    add_request = core.add_request

    def watch(request, *args):
        seen.append(tags_of(request.sampling_params))
        add_request(request, *args)

    monkeypatch.setattr(core, "add_request", watch)
    params = scoring(1, n=3, temperature=1, extra_args={"mine": 1})
    generate(llm, PROMPTS[:2], params)
    generate(llm, PROMPTS[:1], scoring(1))
    *first, second = seen
    assert first == [first[0]] * 6
    assert None is not first[0].call != second.call
    assert params.extra_args == {"mine": 1}


def test_a_result_is_charged_for_the_form_that_it_takes(llm, monkeypatch):
    """Two million scores are 16 MiB as arrays, and ten times that as objects."""
    gate = front_ends[llm.llm_engine.input_processor].gate
    monkeypatch.setattr(gate, "_read_free_bytes", lambda: 40 * MIB)
    monkeypatch.setattr("admission.controller.host_gate._READING_SECONDS", 0)
    flat = scoring(1024, flat_logprobs=True, detokenize=False)
    assert [len(out.prompt_logprobs) for out in generate(llm, PROMPTS, flat)] == [
        250
    ] * 8
    assert admission.prompt_scores(llm, PROMPTS, top_k=1024)["offsets"][-1] == 8 * 249
    with pytest.raises(VLLMValidationError, match="40 MiB is available"):
        generate(llm, PROMPTS, scoring(1024))
    with pytest.raises(ValueError, match=r"top_k .* 40 MiB is available"):
        admission.prompt_scores(llm, PROMPTS * 2, top_k=1024)
    assert not llm.llm_engine.has_unfinished_requests()
