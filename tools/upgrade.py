"""Print what has changed, in a vLLM release, of the code that we patch or rely on.

It then records that release's code as known, so read the diffs before you commit.
"""

import argparse
import difflib
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from packaging.version import Version

from admission.engine import bodies
from admission.engine.patches import PATCHES

DOWNLOADS = Path("build/vllm")
# What we neither wrap nor override, under the file of ours that reasons about it.
RELIED_ON = {
    "cost/sampler.py": {
        "v1.worker.gpu.sample.sampler": "Sampler.__call__ "
        "Sampler.apply_sampling_params",
        "v1.worker.gpu.sample.logprob": "compute_topk_scores compute_token_logprobs",
        "v1.sample.ops.topk_topp_sampler": "apply_top_k_top_p flashinfer_sample",
    },
    "engine/parameters.py": {
        "v1.worker.gpu.sample.logit_bias": "LogitBiasState.add_request",
        "v1.worker.gpu.sample.states": "SamplingStates.add_request",
        "v1.worker.gpu.sample.bad_words": "BadWordsState.add_request",
        "v1.worker.gpu.states": "RequestState.add_request",
    },
    "engine/messages.py": {
        "v1.worker.gpu.async_utils": "AsyncOutput",
        "v1.worker.gpu.model_runner": "GPUModelRunner.sample_tokens",
    },
    "engine/core.py": {
        "v1.engine.core": "EngineCore.__init__ EngineCore.step_with_batch_queue "
        "EngineCoreProc._process_input_queue EngineCoreProc._handle_client_request",
    },
    "engine/scheduler/__init__.py": {
        "v1.request": "Request",
        "v1.core.sched.scheduler": "Scheduler.__init__ Scheduler._needs_no_more_steps "
        # The names of two overrides, in each supported release.
        "Scheduler._try_schedule_encoder_inputs Scheduler._plan_encoder_inputs "
        "Scheduler._reserve_prefill_lookahead Scheduler._clip_prefill_chunk_end",
        "v1.core.sched.async_scheduler": "AsyncScheduler",
    },
    "engine/scheduler/kv_blocks.py": {
        "v1.core.kv_cache_manager": "KVCacheManager.allocate_slots "
        "KVCacheManager.get_computed_blocks",
        "v1.core.single_type_kv_cache_manager": "SingleTypeKVCacheManager "
        "SlidingWindowManager MambaManager",
        "v1.core.block_pool": "BlockPool.free_blocks BlockPool.touch",
    },
    "engine/scheduler/prefix_rule.py": {
        "model_executor.layers.rotary_embedding.__init__": "get_rope",
    },
    "engine/worker/": {
        "v1.worker.worker_base": "WorkerWrapperBase.init_worker",
        "v1.worker.gpu_worker": "Worker.determine_available_memory",
        "v1.worker.utils": "copy_kv_cache_blocks_inplace",
        "model_executor.layers.logits_processor": "LogitsProcessor",
    },
    "engine/frontend/": {
        "sampling_params": "SamplingParams.__post_init__",
        "v1.engine.logprobs": "LogprobsProcessor",
        "v1.engine.async_llm": "AsyncLLM.add_request",
        # The launcher calls it, under the name that we wrap.
        "entrypoints.serve.middleware.register": "init_entrypoints_middleware",
        "entrypoints.launchers.app": "build_app",
        "entrypoints.openai.completion.serving": "OpenAIServingCompletion"
        "._create_completion OpenAIServingCompletion.completion_stream_generator "
        "OpenAIServingCompletion.request_output_to_completion_response",
        "entrypoints.openai.responses.serving": "OpenAIServingResponses"
        ".responses_stream_generator",
    },
}


def names_by_file() -> dict[str, set[str]]:
    names = defaultdict(set)
    for owner, functions in PATCHES.items():
        module, _, cls = owner.partition(":")
        if cls:
            names[module] |= {f"{cls}.{name}" for name in functions}
    for modules in RELIED_ON.values():
        for module, listed in modules.items():
            names[module] |= set(listed.split())
    return {f"{module.replace('.', '/')}.py": names[module] for module in sorted(names)}


def read(package: Path) -> dict[str, dict[str, str]]:
    """By file, the code under each name, and under "" the whole file."""
    code = {}
    for file, names in names_by_file().items():
        path = package / file
        text = path.read_text("utf-8") if path.exists() else ""
        code[file] = {"": text} | bodies.sources(text, names)
    return code


def record_of(package: Path) -> dict[str, dict[str, str]]:
    return {
        file: {name: bodies.digest(text) for name, text in sorted(found.items())}
        for file, found in read(package).items()
    }


def diffs(old: Path, new: Path) -> list[str]:
    before, after, found = read(old), read(new), []
    for file, names in names_by_file().items():
        for name in sorted(names):
            lines = (
                code[file].get(name, "").splitlines(True) for code in (before, after)
            )
            if diff := "".join(difflib.unified_diff(*lines, *[f"{file} {name}"] * 2)):
                found.append(diff)
    return found


def download(version: str) -> Path:
    folder = DOWNLOADS / version
    if not folder.exists():
        install = "uv", "pip", "install", "--quiet", "--no-deps", f"vllm=={version}"
        where = f"--target={folder}", f"--python={sys.executable}"
        subprocess.run([*install, *where], check=True)
    return folder / "vllm"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", type=Version, help="such as 0.37.0")
    version, record = parser.parse_args().version, json.loads(bodies.RECORD.read_text())
    new, release = download(str(version)), f"{version.major}.{version.minor}"
    if earlier := [known for known in map(Version, record) if known < version]:
        changed = diffs(download(f"{max(earlier)}.0"), new)
        print(*changed, f"{len(changed)} have changed since {max(earlier)}.", sep="\n")
    record[release] = record_of(new)
    # A line for each file, so that a diff of the record is short.
    releases = (
        f'"{name}": {{\n'
        + ",\n".join(f'  "{file}": {json.dumps(files[file])}' for file in files)
        + "\n}"
        for name, files in sorted(record.items())
    )
    bodies.RECORD.write_text("{" + ", ".join(releases) + "}\n")


if __name__ == "__main__":
    main()
