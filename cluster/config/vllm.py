"""vLLM's settings that have no counterpart in Baton. Those that have one are aliases in `Settings`.

A setting that asks for what Baton does anyway, or that only tunes vLLM's speed, is passed over with a
warning. Any other is refused with what to use instead.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from cluster.config.settings import flag
from cluster.errors import SetupError

logger = logging.getLogger("baton.config")


@dataclass(frozen=True)
class VllmSetting:
    advice: str
    harmless: tuple[str, ...] | None  # the values to pass over, in lower case; None means all
    is_switch: bool  # A switch takes no value on the command line, and `--no-` before it means false.


def _passed_over(advice: str, *, values: str = "", switches: str = "") -> dict[str, VllmSetting]:
    return _settings(advice, None, values.split(), switches.split())


def _refused(
    advice: str, *, values: str = "", switches: str = "", unless: str = ""
) -> dict[str, VllmSetting]:
    return _settings(advice, tuple(unless.split()), values.split(), switches.split())


def _settings(
    advice: str, harmless: tuple[str, ...] | None, values: Iterable[str], switches: Iterable[str]
) -> dict[str, VllmSetting]:
    taking_values = dict.fromkeys(values, VllmSetting(advice, harmless, False))
    return taking_values | dict.fromkeys(switches, VllmSetting(advice, harmless, True))


VLLM_SETTINGS = {
    **_passed_over(
        "Baton always reads tool calls and thinking, in the format that the chat template shows",
        values="tool_call_parser tool_parser_plugin reasoning_parser chat_template_content_format",
        switches="enable_auto_tool_choice enable_reasoning exclude_tools_when_tool_choice_none",
    ),
    **_passed_over("Baton never runs a model's own code", switches="trust_remote_code"),
    **_passed_over(
        "Baton serves only a model's text",
        values="limit_mm_per_prompt mm_processor_kwargs mm_processor_cache_gb mm_encoder_tp_mode "
        "allowed_local_media_path",
        switches="language_model_only skip_mm_profiling",
    ),
    **_passed_over(
        "prefill is always chunked, and --max-step-tokens bounds a chunk",
        values="long_prefill_token_threshold max_num_partial_prefills max_long_partial_prefills",
        switches="enable_chunked_prefill",
    ),
    **_passed_over(
        "Baton chooses its own kernels, graphs and scheduling",
        values="compilation_config optimization_level max_seq_len_to_capture cuda_graph_sizes "
        "cudagraph_capture_sizes max_cudagraph_capture_size attention_backend num_scheduler_steps "
        "scheduling_policy prefix_caching_hash_algo",
        switches="enforce_eager async_scheduling disable_custom_all_reduce use_v2_block_manager "
        "disable_cascade_attn",
    ),
    **_passed_over(
        "Baton starts its own processes",
        values="distributed_executor_backend max_parallel_loading_workers",
        switches="disable_frontend_multiprocessing",
    ),
    **_passed_over("a page of KV always holds 16 tokens", values="block_size"),
    **_passed_over("a preempted request is recomputed", values="swap_space"),
    **_passed_over("give each request its own seed", values="seed"),
    **_passed_over("a request may ask for up to 20 logprobs", values="max_logprobs"),
    **_passed_over(
        "llguidance enforces structured output", values="guided_decoding_backend structured_outputs_config"
    ),
    **_passed_over("usage always has cached_tokens", switches="enable_prompt_tokens_details"),
    **_passed_over(
        "Baton's logs hold no prompts, and its statistics are at /metrics",
        values="uvicorn_log_level max_log_len",
        switches="disable_log_requests enable_log_requests disable_log_stats disable_uvicorn_access_log",
    ),
    **_passed_over("every reply has X-Request-Id", switches="enable_request_id_headers"),
    **_passed_over("Baton serves no pages of documentation", switches="disable_fastapi_docs"),
    **_refused("use --tp to split a model between GPUs", values="pipeline_parallel_size", unless="1"),
    **_refused(
        "use --colocated N for N whole replicas, or --prefill and --decode",
        values="data_parallel_size",
        unless="1",
    ),
    **_refused("use --tp to split a model between GPUs", switches="enable_expert_parallel", unless="false"),
    **_refused("use `baton scale` to free the GPUs", switches="enable_sleep_mode", unless="false"),
    **_refused("an answer's role is always assistant", values="response_role", unless="assistant"),
    **_refused("use --max-model-len to bound the context", switches="disable_sliding_window", unless="false"),
    **_refused("use --routers", values="api_server_count", unless="1"),
    **_refused(
        "use --prefill and --decode, whose workers transfer KV by themselves", values="kv_transfer_config"
    ),
    **_refused("use --kv-host-gib or --kv-disk", values="kv_offloading_size kv_offloading_backend"),
    **_refused("use --kv-tokens", values="num_gpu_blocks_override kv_cache_memory_bytes"),
    **_refused("use --quantization or --tp to make the model fit", values="cpu_offload_gb", unless="0"),
    **_refused("set HF_HOME to choose where models are kept", values="download_dir"),
    **_refused("set HF_TOKEN", values="hf_token"),
    **_refused(
        "download it with `hf download --revision`, and give the folder",
        values="tokenizer_revision code_revision",
        unless="main",
    ),
    **_refused(
        "Baton reads safetensors in the Hugging Face layout",
        values="load_format config_format tokenizer_mode",
        unless="auto safetensors hf",
    ),
    **_refused(
        "serve a copy of the model whose config.json has the change",
        values="hf_overrides rope_scaling rope_theta",
    ),
    **_refused(
        "defaults come from the model's generation_config.json, so set the others in each request",
        values="generation_config override_generation_config",
        unless="auto",
    ),
    **_refused("send chat_template_kwargs in each request", values="default_chat_template_kwargs"),
    **_refused("use --chat-template", switches="trust_request_chat_template", unless="false"),
    **_refused(
        "send stream_options.include_usage in each request",
        switches="enable_force_include_usage",
        unless="false",
    ),
    **_refused(
        "send return_token_ids in each request", switches="return_tokens_as_token_ids", unless="false"
    ),
    **_refused(
        "send prompts as token ids, which need no flag", switches="skip_tokenizer_init", unless="false"
    ),
    **_refused(
        "merge the adapter into the model, and serve that",
        values="lora_modules max_loras max_lora_rank max_cpu_loras",
        switches="enable_lora",
        unless="false",
    ),
    **_refused(
        "give --speculate ngram or --speculate MODEL, which chooses the number of tokens itself",
        values="speculative_config speculative_model num_speculative_tokens",
    ),
    **_refused("use --task", values="runner convert", unless="auto generate pooling"),
    **_refused(
        "pooling comes from the model's sentence-transformers files",
        values="pooler_config override_pooler_config",
    ),
    **_refused(
        "--allowed-origins allows every method and header",
        values="allowed_methods allowed_headers",
        unless='["*"] *',
    ),
    **_refused(
        "use --allowed-origins, and send the API key in a header",
        switches="allow_credentials",
        unless="false",
    ),
    **_refused(
        "put a reverse proxy in front of Baton", values="root_path middleware uds ssl_ca_certs ssl_cert_reqs"
    ),
}
# vLLM's --quantization may name the format that a checkpoint already has.
_CHECKPOINT_FORMATS = {"awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt"}


def pass_over(name: str, value: object) -> None:
    """Warns that one of `VLLM_SETTINGS` has no effect, or refuses it if `value` asks for something."""
    known = VLLM_SETTINGS[name]
    word = str(value[0] if isinstance(value, list) and len(value) == 1 else value).lower()
    if known.harmless is not None and word not in known.harmless:
        raise SetupError(f"Baton does not have vLLM's {flag(name)}: {known.advice}")
    reason = known.advice if known.harmless is None else "it asks for what Baton does anyway"
    logger.warning("%s has no effect: %s", flag(name), reason)


def names_checkpoint_format(quantization: object) -> bool:
    """Warns if so, because Baton reads the format from the checkpoint."""
    if named := str(quantization).lower() in _CHECKPOINT_FORMATS:
        logger.warning(
            "--quantization %s has no effect: Baton reads a checkpoint's format from its config", quantization
        )
    return named
