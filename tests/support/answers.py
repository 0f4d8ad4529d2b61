"""Asking an engine for scores, and telling whether they are the same answers."""

import pytest
import torch

import admission
from tests.support.engines import engine
from tests.support.reference import reference_logprobs

TOLERANCE = 1e-4


def scoring(top_k=1, /, **options):
    from vllm import SamplingParams

    options = {"max_tokens": 1, "temperature": 0} | options
    return SamplingParams(prompt_logprobs=top_k, **options)


def plain(max_tokens, **options):
    return scoring(None, max_tokens=max_tokens, ignore_eos=True, **options)


def generate(llm, prompts, params, **options):
    return llm.generate(prompts, params, use_tqdm=False, **options)


def stock_outputs(model, prompts, params, **options):
    """From an engine with no plugin, no memory limit and no prefix cache."""
    with engine(model, **options | {"enable_prefix_caching": False}) as llm:
        return generate(llm, prompts, params)


def metric(llm, name, **labels):
    """The sum of `admission_NAME` over the series that have these labels."""
    return sum(
        value
        for series, value in admission.read_metrics(llm).items()
        if series.partition("{")[0] == f"admission_{name}"
        and all(f'{label}="{wanted}"' in series for label, wanted in labels.items())
    )


def assert_same_outputs(actual, expected, tolerance=TOLERANCE):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_rows(ours.prompt_logprobs, theirs.prompt_logprobs, tolerance)
        for choice, stock_choice in zip(ours.outputs, theirs.outputs, strict=True):
            assert choice.token_ids == stock_choice.token_ids
            assert_same_rows(choice.logprobs, stock_choice.logprobs, tolerance)


def assert_same_rows(actual, expected, tolerance=TOLERANCE):
    """Values are close. Ids, their order and ranks are equal but for near-ties."""
    assert (actual is None) == (expected is None)
    ties = 0
    for row, stock_row in zip(actual or (), expected or (), strict=True):
        if stock_row is None:
            assert row is None
            continue
        target = next(iter(stock_row))
        assert next(iter(row)) == target
        for token in row.keys() & stock_row.keys():
            assert _close(row[token].logprob, stock_row[token].logprob, tolerance)
        # Two tokens may swap places only if the values in those places agree.
        best, stock_best = (
            sorted((entry.logprob for entry in each.values()), reverse=True)
            for each in (row, stock_row)
        )
        assert all(map(_close, best, stock_best, [tolerance] * len(best)))
        assert abs(len(row) - len(stock_row)) <= 1
        ties += (
            list(row) != list(stock_row) or row[target].rank != stock_row[target].rank
        )
        assert row[target].rank == pytest.approx(
            stock_row[target].rank, abs=2, rel=20 * tolerance
        )
    if tolerance <= TOLERANCE:
        assert ties <= 2 + len(actual or ()) // 10


def assert_matches_transformers(output, model, top_k, first_row=0, logprobs=None):
    prompt, rows = output.prompt_token_ids, output.prompt_logprobs
    if logprobs is None:
        logprobs = reference_logprobs(model, list(prompt))
    assert len(rows) == len(prompt)
    assert list(rows[: first_row + 1]) == [None] * (first_row + 1)
    for position in range(first_row + 1, len(prompt)):
        row, target, truth = rows[position], prompt[position], logprobs[position - 1]
        values = torch.tensor([entry.logprob for entry in row.values()])
        ranks = [entry.rank for entry in row.values()]
        assert next(iter(row)) == target
        assert (values - truth[list(row)]).abs().max() <= TOLERANCE
        assert len(row) - top_k in (0, 1)
        assert set(ranks) >= set(range(1, top_k + 1))
        # Each value is the one that belongs at its rank.
        in_order = truth.topk(max(ranks)).values
        assert (values - in_order[torch.tensor(ranks) - 1]).abs().max() <= 2 * TOLERANCE


def _close(value, other, tolerance):
    return value == other or abs(value - other) <= tolerance
