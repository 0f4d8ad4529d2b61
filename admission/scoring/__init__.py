"""Hidden states to scores, without ever holding rows x vocabulary. Needs only torch."""

from admission.scoring.api import score
from admission.scoring.failures import is_allocation_failure
from admission.scoring.head import Head
from admission.scoring.logits import LogitsScorer
from admission.scoring.ranks import OneRank, Ranks
from admission.scoring.scorer import Scorer, Scores
from admission.scoring.tiled import TiledScorer

__all__ = [
    "Head",
    "LogitsScorer",
    "OneRank",
    "Ranks",
    "Scorer",
    "Scores",
    "TiledScorer",
    "is_allocation_failure",
    "score",
]
