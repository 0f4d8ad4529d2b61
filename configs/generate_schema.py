"""Writes policy.schema.json. Run `python -m configs.generate_schema`."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from admission.policy import Policy

OUTPUT = Path(__file__).with_name("policy.schema.json")


class _ForEditors(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> dict[str, Any]:
        # YAML reads an empty file or section as null.
        return super().model_schema(schema) | {"type": ["object", "null"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def render() -> str:
    schema = Policy.model_json_schema(schema_generator=_ForEditors)
    return json.dumps({"$schema": _ForEditors.schema_dialect} | schema, indent=2) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
