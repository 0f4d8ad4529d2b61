# yaml-language-server: $schema=policy.schema.json
#
# A chat server that also takes some scoring traffic. The time between tokens
# for the people chatting matters more than scoring throughput.

memory:
  # One call that asks for more than this in results gets a 400, instead of
  # swelling the API server that every stream goes through.
  host_budget: 2GiB

scoring:
  # A decode waits for its whole step, so keep scoring's part of a step short.
  max_rows_per_step: 1024

queue:
  # A 503 lets a load balancer try another replica.
  max_wait: 30

cache:
  # Occasional scoring calls share few prefixes.
  size: 64MiB
