"""Hidden states to scores, without ever holding rows x vocabulary. Needs no vLLM."""

from admission.scoring.api import score
from admission.scoring.failures import is_allocation_failure
from admission.scoring.head import Head, ModelHead
from admission.scoring.query import Query, Scores
from admission.scoring.ranks import OneRank, Ranks
from admission.scoring.scorer import Scorer

__all__ = [
    "Head",
    "ModelHead",
    "OneRank",
    "Query",
    "Ranks",
    "Scorer",
    "Scores",
    "is_allocation_failure",
    "score",
]
