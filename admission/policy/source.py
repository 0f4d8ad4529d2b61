"""The policy in force, following edits to its file."""

import logging
import math
import time
from pathlib import Path
from typing import Literal

from admission.policy.file import (
    PolicyError,
    flatten,
    parse_policy,
    read_policy_file,
)
from admission.policy.model import Policy

logger = logging.getLogger("vllm.admission")

LOOK_INTERVAL_SECONDS = 1.0

# Both choose the scorer, which the workers build and size the KV cache for.
RESTART_KEYS = ("mode", "scoring.head")


class PolicySource:
    """Holds the last good policy of a file, or the defaults if there is no file.

    Looks compare content, not timestamps, so a rename over the file or a
    swapped symlink is an edit like any other. A half-written file can be valid
    YAML, so content counts only once two looks in a row have found it, or the
    file has been left alone for as long as that takes.
    """

    def __init__(self, path: Path | None) -> None:
        # Not resolved: Kubernetes updates a ConfigMap by repointing a symlink.
        self.path = None if path is None else path.absolute()
        content = b"" if self.path is None else read_policy_file(self.path)
        self.policy: Policy = parse_policy(content, origin=str(self.path))
        # The file's bytes, or the reason that it could not be read.
        self._last_seen: bytes | str = content
        self._last_settled: bytes | str = content
        self._looked_at = -math.inf
        self._content = content
        self._row_bytes = 0

    def require_budget(self, row_bytes: int) -> None:
        """From now on, a policy must leave room to sample one token."""
        self._row_bytes = row_bytes
        parse_policy(self._content, str(self.path), row_bytes)

    def poll(self, now: float) -> Literal["ok", "error"] | None:
        """Reload if the file has changed, and say how that went."""
        # `abs`, because a pickled copy may land on a host with another clock.
        if self.path is None or abs(now - self._looked_at) < LOOK_INTERVAL_SECONDS:
            return None
        self._looked_at = now
        previous, self._last_seen = self._last_seen, _look(self.path)
        if self._last_seen == self._last_settled:
            return None
        if self._last_seen != previous and not _is_at_rest(self.path):
            return None
        self._last_settled = self._last_seen
        try:
            self._adopt(self._last_settled)
        except Exception as error:  # whatever the file holds, the engine goes on
            logger.error("vllm-admission: keeping the last good policy: %s", error)
            return "error"
        return "ok"

    def _adopt(self, content: bytes | str) -> None:
        if isinstance(content, str):
            raise PolicyError(content)
        edited = parse_policy(content, str(self.path), self._row_bytes)
        self._content = content
        old, new = flatten(self.policy), flatten(edited)
        scoring = edited.scoring.model_copy(update={"head": self.policy.scoring.head})
        self.policy = edited.model_copy(
            update={"mode": self.policy.mode, "scoring": scoring}
        )
        changed = [key for key in new if new[key] != old[key]]
        applied = [
            f"{key} from {old[key]} to {new[key]}"
            for key in changed
            if key not in RESTART_KEYS
        ]
        logger.info(
            "vllm-admission: reloaded %s; changed: %s",
            self.path,
            ", ".join(applied) or "nothing",
        )
        for key in changed:
            if key in RESTART_KEYS:
                logger.warning(
                    "vllm-admission: %s stays %s; changing it to %s needs a restart",
                    key,
                    old[key],
                    new[key],
                )


def _look(path: Path) -> bytes | str:
    try:
        return read_policy_file(path)
    except PolicyError as error:
        return str(error)


def _is_at_rest(path: Path) -> bool:
    """Lets a front end, which looks only when a request comes, apply an old edit."""
    try:
        # Not the time of modification, which a copy may carry over from its source.
        return time.time() - path.stat().st_ctime > 2 * LOOK_INTERVAL_SECONDS
    except OSError:
        return False
