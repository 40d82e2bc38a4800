"""Describes the bodies that routes read for themselves, which FastAPI therefore cannot see."""

from typing import Any

from pydantic import BaseModel

from lozenge.server.http.schemas import ErrorReply

# Human ubiquitin, from UniProt (CC BY 4.0).
UBIQUITIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"
MASKED_UBIQUITIN = UBIQUITIN.replace("QRLIF", "QRL<mask>F")

_FAILURES: dict[int | str, str] = {
    401: "The API key is missing or wrong",
    422: "Bad input; the message names the record and the position",
    "4XX": "403 another origin, 404, 408 too slow, 409 not ready, 413 too large, 429 busy (see Retry-After)",
    503: "The model has stopped, or the server is shutting down",
}
ERRORS = {status: {"model": ErrorReply, "description": text} for status, text in _FAILURES.items()}


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}


def request_body(
    model: type[BaseModel], example: dict[str, Any], sequence: str | None = None
) -> dict[str, Any]:
    """JSON of the shape `model`; and FASTA too, as text or a file, if there is an example `sequence`."""
    schema = model.model_json_schema()
    content: dict[str, Any] = {
        "application/json": {"schema": _inlined(schema, schema.get("$defs", {})), "example": example}
    }
    if sequence:
        file = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
        content["text/plain"] = {"schema": {"type": "string"}, "example": f">ubiquitin\n{sequence}\n"}
        content["multipart/form-data"] = {
            "schema": {"type": "object", "properties": {"file": file}, "required": ["file"]}
        }
    return {"requestBody": {"required": True, "content": content}}
