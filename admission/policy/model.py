"""The policy's keys: their types, defaults and meanings."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    WithJsonSchema,
    model_validator,
)

from admission.policy.sizes import SIZE_PATTERN, parse_size


def _size(value: Any) -> int:
    return parse_size(str(value))


def _auto(value: Any) -> Any:
    return None if value == "auto" else value


def _any_of(*schemas: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(schemas)})


_AUTO = {"enum": ["auto", None]}
_SIZE_TEXT = {"type": "string", "pattern": SIZE_PATTERN}
_POSITIVE = {"type": "integer", "minimum": 1}

Size = Annotated[
    NonNegativeInt,
    BeforeValidator(_size),
    _any_of(_SIZE_TEXT, {"type": "integer", "minimum": 0}),
]
SizeOrAuto = Annotated[
    Annotated[PositiveInt, BeforeValidator(_size)] | None,
    BeforeValidator(_auto),
    _any_of(_AUTO, _SIZE_TEXT, _POSITIVE),
]
RowsOrAuto = Annotated[
    PositiveInt | None, BeforeValidator(_auto), _any_of(_AUTO, _POSITIVE)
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


class Memory(Section):
    """How much memory the sampling stage and its results may take."""

    budget: SizeOrAuto = _key(
        None,
        "A cap on the sampling stage of one step. auto sets none beyond headroom.",
        allowed="auto or a size above zero, such as 512MiB or 0.5GB",
    )
    headroom_share: float = _key(
        0.8,
        "The share of measured headroom that one step may use.",
        allowed="a number above 0 and at most 1, such as 0.8",
        gt=0,
        le=1,
    )
    host_budget: SizeOrAuto = _key(
        None,
        "Results in flight in the API servers. "
        "auto is a quarter of the host memory that is free at start.",
        allowed="auto or a size above zero, such as 4GiB or 0.5GB",
    )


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
    max_rows_per_step: PositiveInt | None = _key(
        None,
        "Rows scored in one step. Set it to keep steps short for decoding neighbours.",
        allowed="null or a whole number above zero",
    )
    apply_temperature: bool = _key(
        False,
        "Whether a request's temperature, if above 0, applies to its prompt logprobs.",
        allowed="true or false",
    )


class Latency(Section):
    """How long prefill may hold up the requests that are decoding."""

    max_token_gap: PositiveFloat | None = _key(
        None,
        "The target for the seconds between a decoding request's tokens.",
        allowed="null or a number of seconds with no unit, such as 0.05",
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
