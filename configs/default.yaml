# yaml-language-server: $schema=policy.schema.json
#
# Every key at its default, which is what an engine uses with no policy file.
# Use it with:  ADMISSION_POLICY=configs/default.yaml vllm serve MODEL
# Edits apply to a running engine, except to `mode` and `scoring.head`.

mode: enforce              # observe: decide and export, but change nothing

memory:
  budget: auto             # a cap on the sampling stage, such as 512MiB; auto sets none beyond headroom
  headroom_share: 0.8      # the share of measured headroom that one step's scoring may use
  host_budget: auto        # results in flight in the API servers; auto is a quarter of what is free

scoring:
  head: auto               # model: always use the model's own compute_logits
  max_chunk_rows: auto     # auto is the smallest chunk that runs at full speed
  max_rows_per_step: null  # a cap on the rows scored in one step
  apply_temperature: false # true: a request's temperature applies to its prompt logprobs too
  serve_hidden_states: false # true: HTTP clients may ask for hidden states

latency:
  max_token_gap: null      # the target for the seconds between a decoding request's tokens, such as 0.05

queue:
  max_wait: null           # seconds deferred before a 503; null waits
  order: arrival           # fair: callers take turns

cache:
  size: 256MiB             # host memory for cached scores; 0 turns score reuse off
  fixed_model: false       # true: you promise that nothing changes the model, so a script reuses across calls too
