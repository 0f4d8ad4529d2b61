"""Checks an answer's every value against transformers."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.soak.worker import final_norm_weight

TOLERANCE = 1e-4


class Rows(NamedTuple):
    """Rows of logprobs, each padded to 1 + k entries with its target."""

    token_ids: list[list[int]]
    logprobs: list[list[float]]
    top_k: int


class Checker:
    def __init__(self, model: Path) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    @torch.inference_mode()
    def check(self, body: dict[str, Any], answer: Any, versions: range) -> None:
        """Stock could have computed each row with any of these weights' versions."""
        prompts = [prompt for prompt in body["prompt"] for _ in range(body["n"])]
        pairs = list(zip(prompts, answer["choices"], strict=True))
        tokens = [
            torch.tensor(prompt + choice["token_ids"]) for prompt, choice in pairs
        ]
        # The saved norm's weight is all ones.
        states = self._model.model(
            pad_sequence(tokens, batch_first=True), use_cache=False
        )
        for (prompt, choice), hidden in zip(pairs, states[0], strict=True):
            new_tokens, last = choice["token_ids"], len(prompt) - 1
            assert len(new_tokens) == body["max_tokens"], choice["finish_reason"]
            values = [[value] for value in choice["logprobs"]["token_logprobs"]]
            sampled = Rows([[token] for token in new_tokens], values, 0)
            is_greedy = body["temperature"] == 0
            self._check(hidden[last : last + len(values)], sampled, versions, is_greedy)
            if (top_k := body["prompt_logprobs"]) is not None:
                scored = _prompt_rows(prompt, choice["prompt_logprobs"], top_k)
                self._check(hidden[:last], scored, versions)

    @torch.inference_mode()
    def check_arrays(self, body: dict[str, Any], scores: Any, versions: range) -> None:
        sequences = [each for item in body["prompts"] for each in self._sequences(item)]
        tokens = pad_sequence(
            [torch.tensor(ids) for ids, _ in sequences], batch_first=True
        )
        states = self._model.model(tokens, use_cache=False)[0]
        places = [(i, at) for i, (_, scored) in enumerate(sequences) for at in scored]
        index, at = torch.tensor(places, dtype=torch.long).view(-1, 2).T
        ids, logprobs = scores["token_ids"].long(), scores["logprobs"]
        assert scores["positions"].tolist() == at.tolist()
        assert ids[:, 0].equal(tokens[index, at])
        if places:
            rows = Rows(ids.tolist(), logprobs.tolist(), body["top_k"])
            self._check(states[index, at - 1], rows, versions)
        if body["hidden_states"]:
            rebuilt = self._model.lm_head(scores["hidden_states"]).log_softmax(-1)
            assert rebuilt.gather(1, ids).allclose(logprobs, rtol=0, atol=TOLERANCE)

    def _sequences(self, item: dict[str, Any]) -> list[tuple[list[int], Any]]:
        """Each one's tokens, and the positions to score."""
        if context := item.get("context"):
            wholes = [context + end for end in item["continuations"]]
            return [(ids, range(len(context), len(ids))) for ids in wholes]
        if ids := item.get("token_ids"):
            return [(ids, [at for span in item["spans"] for at in range(*span)])]
        ids, scored = [], []
        for message in item["messages"]:  # as the test models' template has it
            ids += self._tokenizer.encode(f"{message['role']}:")
            said = self._tokenizer.encode(f" {message['content']}")
            if message["role"] == "assistant":
                scored += range(len(ids), len(ids) + len(said))
            ids += said + self._tokenizer.encode("\n")
        return [(ids, scored)]

    def _check(
        self, hidden: torch.Tensor, rows: Rows, versions: range, is_greedy: bool = False
    ) -> None:
        assert len(rows.token_ids) == len(hidden)
        token_ids, values = torch.tensor(rows.token_ids), torch.tensor(rows.logprobs)
        top_k = max(rows.top_k, int(is_greedy))
        for version in versions:
            if not len(hidden):
                return
            weight = final_norm_weight(version, hidden.shape[1])
            truth = self._model.lm_head(hidden * weight).log_softmax(-1)
            is_wrong = ~((values - truth.gather(1, token_ids)).abs() <= TOLERANCE).all(
                1
            )
            if top_k:
                # Each of the true top k values must be among the row's.
                best = truth.topk(top_k).values
                found = (best[:, :, None] - values[:, None]).abs().amin(2)
                is_wrong |= found.amax(1) > 2 * TOLERANCE
            hidden, token_ids, values = (
                t[is_wrong] for t in (hidden, token_ids, values)
            )
        assert not len(hidden), f"{len(hidden)} rows match no version in {versions}"


def _prompt_rows(prompt: list[int], given: list[Any], top_k: int) -> Rows:
    assert given[0] is None
    rows = Rows([], [], top_k)
    for target, row in zip(prompt[1:], given[1:], strict=True):
        assert len(row) - top_k in (0, 1)
        keys = [*row, str(target)][: 1 + top_k]
        assert int(keys[0]) == target
        rows.token_ids.append([int(key) for key in keys])
        rows.logprobs.append([row[key]["logprob"] for key in keys])
    return rows
