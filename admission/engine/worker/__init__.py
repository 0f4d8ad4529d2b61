"""What the plugin adds to a worker. The worker-extension slot stays free.

vLLM imports `worker_cls` by name. Ours is made on top of whatever class the user has,
so its name holds that class's: `admission.engine.worker.their:module:Worker`.
"""

from vllm.utils.import_utils import resolve_obj_by_qualname

_PREFIX = f"{__name__}."


class _Name(str):
    """Equals its base's too: the CUDA checkpoint executor asks for vLLM's by name."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), base_name(self))


def name_on_top_of(worker_cls: str) -> str:
    return _Name(_PREFIX + base_name(worker_cls).replace(".", ":"))


def base_name(worker_cls: str) -> str:
    return worker_cls.removeprefix(_PREFIX).replace(":", ".")


def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # First, since a platform may need to be first to import vLLM's model runner.
    base = resolve_obj_by_qualname(base_name(name))
    from admission.engine.worker.subclasses import Worker

    # vLLM adds a worker extension to the direct bases, unless it finds it among them.
    return type(f"Admission{base.__name__}", (Worker, base, *base.__bases__), {})
