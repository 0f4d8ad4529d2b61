"""Another process on each card, which takes the free memory whenever it is told to."""

import ctypes
import subprocess
import sys
from contextlib import ExitStack, contextmanager


@contextmanager
def neighbour(leaves_mib=64, devices=1):
    """Yields a function that has it take whatever has come free since."""
    from tests import phantom

    runtime = phantom.LIBRARY if phantom.IS_ON else phantom.CUDA / "lib/libcudart.so.13"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, runtime, str(i), str(leaves_mib)],
                    **pipes,
                )
            )
            for i in range(devices)
        ]

        def take_the_rest():
            for process in processes:
                process.stdin.write(b"\n")
                assert int(process.stdout.readline()) <= leaves_mib + 2

        take_the_rest()
        yield take_the_rest


def _main(runtime, device, leaves_mib):
    cuda, free, other = ctypes.CDLL(runtime), ctypes.c_size_t(), ctypes.c_size_t()
    cuda.cudaSetDevice(int(device))
    for _ in sys.stdin:
        cuda.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(other))
        if (pages := (free.value >> 21) - int(leaves_mib) // 2) > 0:
            cuda.cudaMalloc(ctypes.byref(other), ctypes.c_size_t(pages << 21))
        cuda.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(other))
        print(free.value >> 20, flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
