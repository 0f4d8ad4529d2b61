"""Starting an engine and asking it for scores, in a side's own process."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pydoc_data.topics import topics
from typing import Any, NamedTuple, NoReturn

import admission
from admission.cli.console import CommandError

FLAG = "admission.Scheduler"
DEFAULTS = {"max_tokens": 1, "temperature": 0, "detokenize": False, "ignore_eos": True}

Prompts = list[list[int]]
# Logprobs by token id, the actual token's first. None if it was not asked for.
Row = dict[int, float] | None


class Scores(NamedTuple):
    rows: list[list[Row]]  # for each prompt
    reused_tokens: int


class Facts(NamedTuple):
    is_on_cpu: bool
    dtype: str
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    kv_cache_tokens: int
    plugin: dict[str, str] | None  # the labels of `admission_info`


def parse_flags(kind: Any, model: str, flags: Sequence[str]) -> Any:
    """vLLM's engine flags, as for `vllm serve`, into this kind of `EngineArgs`."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise CommandError(f"among vLLM's engine flags, {message}")

    arguments = kind.from_cli_args(kind.add_cli_args(Parser()).parse_args(list(flags)))
    arguments.model = model
    return arguments


@contextmanager
def engine(model: str, flags: Sequence[str], has_plugin: bool) -> Iterator[Any]:
    from vllm import LLM, EngineArgs

    arguments = parse_flags(EngineArgs, model, flags)
    if arguments.scheduler_cls == FLAG:
        arguments.scheduler_cls = None
    policy = os.environ.pop("ADMISSION_POLICY", None)
    with tempfile.NamedTemporaryFile(suffix=".yaml") as default_policy:
        if has_plugin:  # not by the flag, which may name the user's own scheduler
            os.environ["ADMISSION_POLICY"] = policy or default_policy.name
        llm = LLM.from_engine_args(arguments)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


def facts(llm: Any) -> Facts:
    config = llm.llm_engine.vllm_config
    model, vocab_size = config.model_config, config.model_config.get_vocab_size()
    return Facts(
        config.device_config.device_type == "cpu",
        str(model.dtype).removeprefix("torch."),
        vocab_size,
        model.max_model_len,
        vocab_size if model.max_logprobs < 0 else model.max_logprobs,
        config.cache_config.kv_cache_size_tokens or 0,
        _plugin_labels(llm),
    )


def manual_tokens(llm: Any, topic: str) -> list[int]:
    """A page of Python's own manual. With no tokenizer, its bytes stand for tokens."""
    text = " ".join(topics[topic].split())
    if llm.llm_engine.vllm_config.model_config.skip_tokenizer_init:
        return list(text.encode())
    return llm.get_tokenizer().encode(text)


def generate(llm: Any, prompts: Prompts, options: dict[str, Any]) -> list[Any]:
    from vllm import SamplingParams

    return llm.generate(prompts, SamplingParams(**DEFAULTS | options), use_tqdm=False)


def score(llm: Any, prompts: Prompts, options: dict[str, Any]) -> Scores:
    outputs = generate(llm, prompts, options)
    rows = [
        [row and {t: e.logprob for t, e in row.items()} for row in out.prompt_logprobs]
        for out in outputs
    ]
    return Scores(rows, sum(output.num_cached_tokens or 0 for output in outputs))


def _plugin_labels(llm: Any) -> dict[str, str] | None:
    from prometheus_client.parser import parse_labels

    try:
        metrics = admission.read_metrics(llm)
    except ValueError:  # it is off
        return None
    (series,) = (name for name in metrics if name.startswith("admission_info{"))
    return parse_labels(series.partition("{")[2][:-1])
