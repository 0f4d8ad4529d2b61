# yaml-language-server: $schema=policy.schema.json
#
# An engine that shares its GPU with other work, such as a trainer, whose
# memory use rises and falls.

memory:
  # The engine holds what its own steps need. Stay well within that, since a
  # trainer in the same process draws on it too.
  budget: 256MiB
  # Leave room for the trainer to grow between a reading and the step.
  headroom_share: 0.5

queue:
  # Sit out the neighbour's peaks, but not a neighbour that never lets go.
  max_wait: 300
