"""Engines, servers, small models and reference scores for the tests."""

from tests.support.engines import engine
from tests.support.models import lora_folder, model_folder
from tests.support.reference import random_tokens, reference_logprobs
from tests.support.servers import Server, server

__all__ = [
    "Server",
    "engine",
    "lora_folder",
    "model_folder",
    "random_tokens",
    "reference_logprobs",
    "server",
]
