"""The policy's keys: their types, defaults and meanings."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from admission.policy.sizes import SIZE_PATTERN, exact_size, format_size, parse_size

# A size with no unit counts bytes. One this small was meant as MiB or GiB.
MIN_BARE_BYTES = 200_000
# No model samples a token in less. An engine knows its own, higher figure.
MIN_BUDGET_BYTES = 8 << 10
MAX_ROWS = 2**31 - 1


def _slip(advice: str) -> PydanticCustomError:
    """A value of the right form that cannot be what was meant."""
    return PydanticCustomError("slip", "{advice}", {"advice": advice})


def _size(value: Any) -> int:
    if not isinstance(value, str | int):
        raise ValueError("a size is a number and a unit")
    return parse_size(str(value).strip())


def _budget(value: Any) -> int:
    """A forgotten unit here would have every request refused."""
    size = _size(value)
    if str(value).strip()[-1].isdigit() and 0 < size < MIN_BARE_BYTES:
        unit = "GiB" if size < 64 else "MiB"
        raise _slip(f"a size with no unit counts bytes: did you mean {size}{unit}?")
    return size


def _auto(value: Any) -> Any:
    return None if value == "auto" else value


def _any_of(*schemas: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(schemas)})


_AUTO = {"enum": ["auto", None]}
_SIZE_TEXT = {"type": "string", "pattern": SIZE_PATTERN}
_POSITIVE = {"type": "integer", "minimum": 1}
_BYTES = {"type": "integer", "minimum": MIN_BARE_BYTES}

# The marks "size" and "auto" say how `spelt` writes a value.
Size = Annotated[
    NonNegativeInt,
    BeforeValidator(_size),
    _any_of(_SIZE_TEXT, {"type": "integer", "minimum": 0}),
    "size",
]
SizeOrAuto = Annotated[
    Annotated[PositiveInt, BeforeValidator(_budget)] | None,
    BeforeValidator(_auto),
    _any_of(_AUTO, _SIZE_TEXT, _BYTES),
    "size",
    "auto",
]
Rows = Annotated[PositiveInt, Field(le=MAX_ROWS)]
RowsOrAuto = Annotated[
    Rows | None, BeforeValidator(_auto), _any_of(_AUTO, _POSITIVE), "auto"
]


def _key(default: Any, meaning: str, *, allowed: str, **limits: Any) -> Any:
    # Editors show a schema's `errorMessage`, and so does `load_policy`.
    extra: dict[str, Any] = {"errorMessage": f"expected {allowed}"}
    return Field(default, description=meaning, json_schema_extra=extra, **limits)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value

    def spelt(self, name: str) -> str:
        """A key's value as a policy file would give it."""
        value, marks = getattr(self, name), type(self).model_fields[name].metadata
        if value is None:
            return "auto" if "auto" in marks else "null"
        return exact_size(value) if "size" in marks else str(value).lower()


class Memory(Section):
    """How much memory the sampling stage and its results may take."""

    budget: SizeOrAuto = _key(
        None,
        "A cap on the sampling stage of one step. auto sets none beyond headroom.",
        allowed="auto or a size above zero, such as 512MiB or 0.5GB",
    )
    headroom_share: float = _key(
        0.8,
        "The share of measured headroom that one step's scoring may use. "
        "Below 0.8 it limits vLLM's sampler too.",
        allowed="a number above 0 and at most 1, such as 0.8",
        gt=0,
        le=1,
    )
    host_budget: SizeOrAuto = _key(
        None,
        "Results in flight in the API servers. "
        "auto is a quarter of the free host memory.",
        allowed="auto or a size above zero, such as 4GiB or 0.5GB",
    )

    @field_validator("budget")
    @classmethod
    def _fits_one_row(cls, budget: int | None, info: ValidationInfo) -> int | None:
        needed = max(MIN_BUDGET_BYTES, (info.context or {}).get("row_bytes", 0))
        if budget is not None and budget < needed:
            raise _slip(
                f"sampling one token takes at least {format_size(needed)}, so chat "
                "requests would be refused: check the unit, as in 512MiB"
            )
        return budget


class Scoring(Section):
    """How prompt rows are scored."""

    head: Literal["auto", "model"] = _key(
        "auto",
        "model always uses the model's own compute_logits. A change needs a restart.",
        allowed="auto or model",
    )
    max_chunk_rows: RowsOrAuto = _key(
        None,
        "Rows scored at once. auto is the smallest chunk that runs at full speed.",
        allowed="auto or a whole number above zero",
    )
    max_rows_per_step: Rows | None = _key(
        None,
        "A cap on the rows scored in one step.",
        allowed="null or a whole number above zero",
    )
    apply_temperature: bool = _key(
        False,
        "Whether a request's temperature, if above 0, applies to its prompt logprobs.",
        allowed="true or false",
    )
    serve_hidden_states: bool = _key(
        False,
        "Whether HTTP clients may ask /v1/prompt_scores for hidden states.",
        allowed="true or false",
    )


class Latency(Section):
    """How long prefill may hold up the requests that are decoding."""

    max_token_gap: float | None = _key(
        None,
        "The target for the seconds between a decoding request's tokens.",
        allowed="null or seconds from 0.001 to under 10, such as 0.05 for 50 ms",
        ge=0.001,
        lt=10,
    )


class Queue(Section):
    """What happens to a request that has to wait."""

    max_wait: NonNegativeFloat | None = _key(
        None,
        "Seconds that a request may be deferred before it gets a 503. null waits.",
        allowed="null or a number of seconds with no unit, such as 30",
    )
    order: Literal["arrival", "fair"] = _key(
        "arrival",
        "fair makes callers take turns by tokens, within each priority.",
        allowed="arrival or fair",
    )


class Cache(Section):
    """Reuse of scores across requests that share a prefix."""

    size: Size = _key(
        256 * 2**20,
        "Host memory for cached scores, per engine. 0 turns score reuse off.",
        allowed="0 or a size such as 256MiB or 0.5GB",
    )
    fixed_model: bool = _key(
        False,
        "You promise that nothing changes the model, so scores are reused across "
        "calls in any engine.",
        allowed="true or false",
    )


class Policy(Section):
    """A vllm-admission policy. Every key is optional."""

    mode: Literal["enforce", "observe"] = _key(
        "enforce",
        "observe decides and exports, but changes nothing. A change needs a restart.",
        allowed="enforce or observe",
    )
    memory: Memory = Memory()
    scoring: Scoring = Scoring()
    latency: Latency = Latency()
    queue: Queue = Queue()
    cache: Cache = Cache()
