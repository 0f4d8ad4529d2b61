# yaml-language-server: $schema=policy.schema.json
#
# A chat server that also takes some scoring traffic. The time between tokens
# for the people chatting matters more than scoring throughput.

memory:
  # One call that asks for more than this in results gets a 400, instead of
  # swelling the API server that every stream goes through.
  host_budget: 2GiB

latency:
  # A decode waits for its whole step, so steps take only as much prefill as fits
  # in 50 ms, which is 20 tokens a second for each reader.
  max_token_gap: 0.05

queue:
  # A new chat or a short call need not wait behind another caller's batch.
  order: fair
  # A 503 lets a load balancer try another replica.
  max_wait: 30

cache:
  # Occasional scoring calls share few prefixes.
  size: 64MiB
