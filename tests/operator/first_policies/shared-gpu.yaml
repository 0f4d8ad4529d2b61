# yaml-language-server: $schema=policy.schema.json
#
# An engine that shares its GPU with another process, such as a trainer, whose
# memory use rises and falls.

memory:
  # Stay small even when the card looks empty: the neighbour will want it back.
  budget: 256MiB
  # Leave room for the neighbour to grow between a reading and the step.
  headroom_share: 0.5

queue:
  # Sit out the neighbour's peaks, but not a neighbour that never lets go.
  max_wait: 300
