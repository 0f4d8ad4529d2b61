# yaml-language-server: $schema=policy.schema.json
#
# An engine that has its GPU to itself and only scores, for lm-eval or as a
# distillation teacher. Throughput matters and no request may be lost.

memory:
  # Nothing else takes memory between a reading and the step, so a small margin will do.
  headroom_share: 0.9

queue:
  # Evaluation clients give up after a few retries, so never answer 503.
  max_wait: null

cache:
  # Few-shot prompts repeat the same context for every question and choice.
  size: 2GiB
