"""lm-eval tasks of several shapes, made from MMLU's questions.

MMLU is by Hendrycks et al. (arXiv:2009.03300), under the MIT licence. Its files are
in the `data.tar` that https://github.com/hendrycks/test links to.
"""

import csv
from pathlib import Path
from typing import Any, NamedTuple

Question = dict[str, Any]

LETTERED = (
    "{{question.strip()}}\nA. {{choices[0]}}\nB. {{choices[1]}}\n"
    "C. {{choices[2]}}\nD. {{choices[3]}}\nAnswer:"
)
_LETTERS = {"doc_to_text": LETTERED, "doc_to_choice": list("ABCD")}
# As in ARC and HellaSwag, each choice's own text is scored.
_TEXTS = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"}
_FIRST_FIVE = {"num_fewshot": 5, "fewshot_config": {"sampler": "first_n"}}
_RANDOM_FIVE = {"num_fewshot": 5, "fewshot_split": "test"}


class Shape(NamedTuple):
    config: dict[str, Any]
    has_description: bool = False
    is_chat: bool = False


SHAPES = {
    "5-shot": Shape(_LETTERS | _FIRST_FIVE, has_description=True),  # MMLU's own
    "zero-shot, letters": Shape(_LETTERS),
    "zero-shot, texts": Shape(_TEXTS),
    "zero-shot, texts, chat template": Shape(_TEXTS, is_chat=True),
    "5 random shots": Shape(_LETTERS | _RANDOM_FIVE),
}


def read_questions(mmlu: Path, subject: str, split: str) -> list[Question]:
    """From MMLU's own files, or from copies with a header and numbered answers."""
    name = f"{subject}_{split}.csv"
    if (path := next(mmlu.rglob(name), None)) is None:
        raise SystemExit(f"{mmlu} has no {name}")
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [
            {"question": text, "choices": choices, "answer": "ABCD0123".index(key) % 4}
            for text, *choices, key in csv.reader(file)
            if key != "answer"
        ]


def requests_of(
    mmlu: Path, subject: str, shape: Shape, tokenizer: Any, limit: int | None = None
) -> list[Any]:
    """What lm-eval asks of a model for this task: four requests a question."""
    import datasets
    import lm_eval
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    splits = {
        split: datasets.Dataset.from_list(read_questions(mmlu, subject, split))
        for split in ("dev", "test")
    }
    topic = subject.replace("_", " ")
    about = f"The following are multiple choice questions (with answers) about {topic}."
    task = {
        "task": subject,
        "custom_dataset": lambda **_: datasets.DatasetDict(splits),
        "test_split": "test",
        "fewshot_split": "dev",
        "output_type": "multiple_choice",
        "description": f"{about}\n\n" * shape.has_description,
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean"}],
    } | shape.config
    asked: list[Any] = []

    class Recorder(get_model("dummy")):
        tokenizer_name = "recorder"

        def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
            asked.extend(requests)
            return [(0.0, False)] * len(requests)

        def apply_chat_template(self, messages: Any, **options: Any) -> str:
            return tokenizer.apply_chat_template(messages, tokenize=False, **options)

    lm_eval.simple_evaluate(
        Recorder(),
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        limit=limit,
        apply_chat_template=shape.is_chat,
        bootstrap_iters=0,
    )
    return asked
