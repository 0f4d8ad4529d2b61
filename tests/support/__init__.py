"""Engines, servers, small models and reference scores for the tests."""

from tests.support.answers import (
    assert_matches_transformers,
    assert_same_outputs,
    assert_same_rows,
    generate,
    metric,
    plain,
    scoring,
    stock_outputs,
)
from tests.support.engines import (
    core_of,
    engine,
    finish,
    guarded,
    reuse_every_token,
    seal,
    set_policy,
    submit,
)
from tests.support.launch import FLAG, MIB, NGRAM
from tests.support.models import lora_folder, model_folder, narrow_model
from tests.support.reference import random_tokens, reference_logprobs
from tests.support.servers import Server, server

__all__ = [
    "FLAG",
    "MIB",
    "NGRAM",
    "Server",
    "assert_matches_transformers",
    "assert_same_outputs",
    "assert_same_rows",
    "core_of",
    "engine",
    "finish",
    "generate",
    "guarded",
    "lora_folder",
    "metric",
    "model_folder",
    "narrow_model",
    "plain",
    "random_tokens",
    "reference_logprobs",
    "reuse_every_token",
    "scoring",
    "seal",
    "server",
    "set_policy",
    "stock_outputs",
    "submit",
]
