"""Every attribute of vLLM's that we use, by the class or module that has it.

Start-up checks them along with the patches, so that a name that is gone stops the
engine before it serves, and not in some later step. A test keeps the table complete.
"""

from admission.engine.versions import IS_0_35

_EMBEDDING = "model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding"

ATTRIBUTES = {
    # Config.
    "envs": "VLLM_BATCH_INVARIANT VLLM_LOG_STATS_INTERVAL VLLM_PLUGINS "
    "VLLM_USE_RUST_FRONTEND",
    "engine.arg_utils:EngineArgs": "scheduler_cls",
    "config:VllmConfig": "cache_config device_config instance_id is_mm_encoder_only "
    "ec_transfer_config kv_transfer_config load_config max_concurrent_batches "
    "model_config "
    "parallel_config scheduler_config weight_transfer_config",
    "config:CacheConfig": "block_size enable_prefix_caching kv_cache_memory_bytes "
    "kv_sharing_fast_prefill",
    "config:DeviceConfig": "device_type",
    "config:KVTransferConfig": "kv_connector_module_path",
    "config:LoadConfig": "load_format",
    "config:ModelConfig": "dtype get_hidden_size get_total_num_hidden_layers "
    "get_vocab_size head_dtype hf_text_config is_diffusion is_mm_prefix_lm "
    "logits_processors logprobs_mode "
    "max_logprobs max_model_len runner_type served_model_name",
    "config:ParallelConfig": "_api_process_count data_parallel_index "
    "decode_context_parallel_size distributed_executor_backend "
    "prefill_context_parallel_size tensor_parallel_size worker_cls "
    "worker_extension_cls world_size pipeline_parallel_size",
    "config:SchedulerConfig": "async_scheduling disable_chunked_mm_input "
    "enable_chunked_prefill get_scheduler_cls max_num_batched_tokens policy "
    "scheduler_cls",
    # Requests.
    "sampling_params:SamplingParams": "_detokenize_logprobs all_stop_token_ids "
    "allowed_token_ids bad_words "
    "bad_words_token_ids detokenize extra_args flat_logprobs frequency_penalty "
    "ignore_eos logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens n "
    "num_logprobs output_kind presence_penalty prompt_logprob_start "
    "prompt_logprob_token_ids prompt_logprobs repetition_penalty seed "
    "skip_reading_prefix_cache stop stop_token_ids structured_outputs temperature "
    "thinking_token_budget top_k top_p",
    "sampling_params:RequestOutputKind": "CUMULATIVE DELTA FINAL_ONLY",
    "lora.request:LoRARequest": "load_inplace lora_int_id lora_name lora_path",
    "multimodal.inputs:MultiModalFeatureSpec": "identifier mm_hash mm_position",
    "multimodal.inputs:PlaceholderRange": "length offset",
    "v1.request:Request": "_all_token_ids arrival_time block_hashes cache_salt "
    "drop_stale_output is_prefill_chunk "
    "get_prefix_cache_hit_limit is_finished lora_request mm_features "
    "next_decode_eligible_step num_computed_tokens num_output_placeholders "
    "num_output_tokens num_preemptions num_prompt_tokens num_stale_output_tokens "
    "num_tokens num_tokens_with_spec prefill_stats prefix_cache_hit_limit priority "
    "prompt_embeds prompt_token_ids request_id resumable sampling_params status",
    "v1.request:RequestStatus": "RUNNING WAITING",
    # The engine core.
    "v1.engine.core:EngineCoreProc": "checkpoint_state engine_index input_queue "
    "is_running is_sleeping model_executor output_queue scheduler",
    "v1.core.sched.scheduler:Scheduler": "_needs_no_more_steps aux_output_connector "
    "block_size collect_stats connector current_step grammar_compile_error_reqs "
    "hash_block_size is_encoder_decoder kv_cache_manager max_num_active_reqs "
    "max_num_encoder_input_tokens max_num_running_reqs max_num_scheduled_tokens "
    "need_mamba_block_aligned_split num_prefill_lookahead num_spec_tokens "
    "kv_holding_waiting prefix_replay_tokens requests running waiting"
    + ("" if IS_0_35 else " prefill_chunk_alignment prefill_kv_stopped"),
    "v1.core.sched.interface:PauseState": "PAUSED_NEW",
    "v1.core.sched.request_queue:SchedulingPolicy": "FCFS PRIORITY",
    "v1.core.sched.request_queue:TalliedRequestQueue": "_queue",
    "v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens "
    "kv_cache_block_copies scheduled_new_reqs "
    "scheduled_spec_decode_tokens total_num_scheduled_tokens",
    "v1.core.sched.output:NewRequestData": "block_ids req_id",
    "v1.core.kv_cache_manager:KVCacheManager": "block_pool coordinator "
    "create_kv_cache_blocks empty_kv_cache_blocks evict_blocks get_blocks "
    "get_computed_blocks",
    "v1.core.kv_cache_coordinator:KVCacheCoordinator": "single_type_managers",
    "v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager": "block_size "
    "_pending_cow_copies get_num_skipped_tokens req_to_blocks",
    "v1.kv_cache_interface:KVCacheConfig": "num_blocks",
    "v1.core.block_pool:BlockPool": "blocks free_block_queue get_num_free_blocks "
    "get_cached_block null_block touch"
    + ("" if IS_0_35 else " is_block_unmaterialized"),
    "v1.core.kv_cache_utils:FreeKVCacheBlockQueue": "append_n remove",
    "v1.core.kv_cache_utils:KVCacheBlock": "block_hash block_id is_null ref_cnt",
    "v1.outputs:ModelRunnerOutput": "kv_connector_output prompt_logprobs_dict "
    "prompt_token_id_logprobs_dict req_ids sampled_token_ids",
    "v1.outputs:KVConnectorOutput": "invalid_block_ids",
    "v1.outputs:LogprobsTensors": "logprob_token_ids logprobs to_cpu_nonblocking",
    # A worker.
    "v1.worker.worker_base:WorkerWrapperBase": "vllm_config worker",
    "v1.worker.gpu_worker:Worker": "cudagraph_memory_estimate model_runner "
    "peak_activation_memory",
    "v1.worker.extensible_kv_cache:ExtensibleKVCache": "reserved_headroom_bytes "
    "torch_reserve_growth_bytes",
    "v1.worker.gpu.model_runner:GPUModelRunner": "batch_sharder device encoder_cache "
    "extensible_kv_cache kv_cache_config kv_caches max_num_reqs model model_state "
    "num_speculative_steps "
    "prompt_logprobs_worker rejection_sampler req_states sampler",
    "v1.worker.gpu.mm.encoder_cache:EncoderCache": "encoder_outputs",
    "v1.worker.gpu.input_batch:InputBatch": "cu_num_logits idx_mapping "
    "num_computed_prefill_tokens_np num_draft_tokens num_reqs num_scheduled_tokens "
    "query_start_loc_np req_ids seq_lens",
    "v1.worker.gpu.states:RequestState": "prefill_len",
    "v1.worker.gpu.buffer_utils:UvaBackedTensor": "gpu",
    "v1.worker.gpu.sample.output:SamplerOutput": "logprobs_tensors",
    "v1.worker.gpu.sample.sampler:Sampler": "logits_processors logprobs_mode "
    "return_sampling_mask use_flashinfer",
    "v1.worker.gpu.sample.logit_bias": "MAX_NUM_ALLOWED_TOKEN_IDS "
    "MAX_NUM_LOGIT_BIAS_TOKENS MAX_NUM_STOP_TOKEN_IDS",
    "v1.sample.ops.topk_topp_sampler": "HAS_TRITON",
    "v1.sample.ops.topk_topp_triton": "apply_top_k_top_p_triton"
    + ("" if IS_0_35 else " is_supported reserve_workspace"),
    "distributed.parallel_state:GroupCoordinator": "all_gather all_reduce cpu_group "
    "rank_in_group world_size",
    "model_executor.layers.logits_processor:LogitsProcessor": "head_dtype "
    "logits_as_input org_vocab_size scale soft_cap",
    _EMBEDDING: "embedding_dim num_embeddings_per_partition org_vocab_size "
    "quant_method shard_indices tp_size",
    f"{_EMBEDDING}ShardIndices": "org_vocab_end_index org_vocab_start_index",
    # A front end.
    "entrypoints.llm:LLM": "llm_engine",
    "v1.engine.llm_engine:LLMEngine": "get_num_unfinished_requests",
    "v1.engine.async_llm:AsyncLLM": "abort engine_core input_processor output_handler "
    "output_processor renderer",
    "v1.engine.core_client": "InprocClient SyncMPClient",
    "v1.engine.core_client:AsyncMPClient": "call_utility_all_async client_index",
    "v1.engine.core_client:SyncMPClient": "call_utility",
    "v1.engine:EngineCoreOutput": "error finish_reason finished "
    "new_prompt_logprobs_tensors new_token_ids prompt_token_id_logprobs",
    "v1.engine:FinishReason": "ERROR",
    "v1.engine:UtilityOutput": "call_id result",
    "v1.engine.output_processor:OutputProcessor": "request_states tokenizer",
    "v1.engine.output_processor:OutputProcessorOutput": "reqs_to_abort request_outputs",
    "v1.engine.output_processor:RequestState": "external_req_id logprobs_processor "
    "parent_req prompt_len prompt_token_ids queue",
    "v1.engine.logprobs:LogprobsProcessor": "_append_rows _correct_decoded_token "
    "_decode_rows _get_sampled_context_ids detokenize_sample_logprobs tokenizer",
    "outputs:CompletionOutput": "cumulative_logprob",
    "outputs:RequestOutput": "finished outputs",
    "outputs:RequestError": "code message to_exception",
    "renderers:BaseRenderer": "_executor default_cmpl_tok_params "
    "queue_mm_cache_invalidations tokenize_prompt",
    "entrypoints.openai.completion.serving:OpenAIServingCompletion": "engine_client "
    "_get_data_parallel_rank _get_priority _maybe_get_adapters "
    "return_tokens_as_token_ids",
    "entrypoints.generate.base.protocol": "PRIORITY_MAX PRIORITY_MIN "
    "validate_cache_salt",
    "entrypoints.serve.utils.api_utils": "load_aware_call validate_json_request "
    "with_cancellation",
    "entrypoints.openai.chat_completion.protocol": "ChatCompletionLogProbs "
    "ChatCompletionLogProbsContent",
    "entrypoints.scale_out.token_in_token_out.protocol": "GenerateLogProbs "
    "GenerateLogProbsContent",
    "entrypoints.openai.responses.serving:OpenAIServingResponses": "enable_store "
    "use_harmony",
}
