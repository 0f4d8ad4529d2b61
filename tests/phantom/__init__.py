"""A phantom H100: NVIDIA's libraries replaced by one that only keeps accounts.

All above it is real. Whatever is read from the device is 0.
"""

import ctypes
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILDS = HERE.parents[1] / "build" / "phantom"
SITE = Path(importlib.util.find_spec("torch").origin).parent.parent
CUDA = SITE / "nvidia/cu13"
LIBRARY = "libcuda.so.1"

IS_ON = "PHANTOM_LEDGER" in os.environ


def what_is_missing():
    """What the phantom needs and this machine lacks, or None."""
    if not CUDA.exists():
        return "a build of torch for CUDA 13"
    return next((tool for tool in ("gcc", "nm") if not shutil.which(tool)), None)


@contextmanager
def new_devices():
    """Yield the environment for processes that share two empty cards."""
    folder = _build()
    path = [str(HERE / "site"), os.environ.get("PYTHONPATH")]
    with tempfile.NamedTemporaryFile(prefix="phantom-ledger-") as ledger:
        yield {
            "LD_PRELOAD": str(folder / LIBRARY),
            "LD_LIBRARY_PATH": str(folder),
            "TRITON_LIBCUDA_PATH": str(folder),
            # These two are for FlashInfer, which builds its sampler with nvcc.
            "LIBRARY_PATH": str(folder),
            "CPATH": str(CUDA / "include"),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PHANTOM_LEDGER": ledger.name,
            "PHANTOM_DEVICES": "2",
            "VLLM_NCCL_SO_PATH": str(folder / LIBRARY),
            "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
            "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
            "FLASHINFER_NO_DOWNLOAD": "1",
            "ADMISSION_TESTBED": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
        }


def launches():
    """The kernels, graphs and copies that this process has queued."""
    return ctypes.c_long.in_dll(ctypes.CDLL(LIBRARY), "phantom_launches").value


def waits():
    """How often this process has waited for a stream or the device."""
    return ctypes.c_long.in_dll(ctypes.CDLL(LIBRARY), "phantom_waits").value


def _build():
    source = (HERE / "phantom.c").read_bytes() + Path(__file__).read_bytes()
    folder = BUILDS / hashlib.sha256(source + bytes(SITE)).hexdigest()[:12]
    if folder.exists():
        return folder
    BUILDS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        (draft / "rest.c").write_text(
            "static int succeed(void) { return 0; }\n"
            + "".join(
                f'int {name}(void) __attribute__((weak, alias("succeed")));\n'
                for name in sorted(_nvidia_functions())
            )
        )
        flags = ["-O2", "-w", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}"]
        files = [HERE / "phantom.c", draft / "rest.c", "-o", draft / LIBRARY]
        subprocess.run(["gcc", *flags, f"-I{CUDA}/include", *files], check=True)
        for alias in ("libcuda.so", "libcudart.so", "libnvidia-ml.so.1"):
            (draft / alias).symlink_to(LIBRARY)
        with suppress(OSError):  # another process built it first
            draft.rename(folder)
    return folder


def _nvidia_functions():
    libraries = [CUDA / f"lib/lib{x}.so.13" for x in ("cudart", "cublas", "cublasLt")]
    command = ["nm", "-D", "--defined-only", SITE / "nvidia/nccl/lib/libnccl.so.2"]
    symbols = subprocess.check_output([*command, *libraries], text=True)
    names = set(re.findall(r" [TW] ((?:_*cu|nccl)\w+)", symbols))
    names |= set(re.findall(r"\bcu[A-Z]\w+", (CUDA / "include/cuda.h").read_text()))
    in_driver = [name for name in names if re.fullmatch(r"cu[A-Z][A-Za-z]+", name)]
    names |= {f"{name}_v{version}" for name in in_driver for version in (2, 3)}
    pynvml = (SITE / "pynvml.py").read_text()
    names |= set(re.findall(r'GetFunctionPointer\("(nvml\w+)"', pynvml))
    torch = (SITE / "torch/lib/libc10_cuda.so").read_text("latin-1")
    return names | set(re.findall(r"\0(nvml[A-Z]\w+)", torch))
