"""The options, bodies and replies of the routes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from lozenge.model.operations import Embed, Predict, Score
from lozenge.model.options import DEFAULT_TOP_K, KeyKind, Pooling, ScoreMethod, parse_positions
from lozenge.model.results import Prediction
from lozenge.server.formats.outputs import Dtype
from lozenge.server.jobs.store import Status


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


def _positions(value: Any) -> Any:
    """Also "5,17,20-24", which a query gives once or several times."""
    items = value if isinstance(value, list) else [value]
    return (
        parse_positions(",".join(items)) if items and all(isinstance(item, str) for item in items) else items
    )


class EmbedFields(Strict):
    pooling: Pooling = Field("none", description="`none` gives one row for each residue")
    layer: int = Field(-1, description="0 is the token embeddings, and -1 the last layer")

    def operation(self) -> Embed:
        return Embed(self.pooling, self.layer)


class EmbedOptions(EmbedFields):
    format: Literal["json", "npz", "h5", "parquet"] = "json"


class PredictOptions(Strict):
    positions: Annotated[list[int], BeforeValidator(_positions)] = Field(
        [],
        description="1-based, each masked alone: `5,17,20-24`. Every `<mask>` is predicted too",
        fail_fast=True,
    )
    top_k: int = Field(DEFAULT_TOP_K, ge=1, le=20)

    def operation(self) -> Predict:
        return Predict(self.positions, self.top_k)


class ScoreOptions(Strict):
    method: ScoreMethod = Field(
        "masked", description="masked or wild-type marginals, or pseudo-log-likelihood"
    )
    offset: int = Field(1, description="the number of the first residue", ge=-(10**9), le=10**9)

    def operation(self) -> Score:
        return Score(self.method, self.offset)


TASK_OPTIONS: dict[str, type[EmbedFields | PredictOptions | ScoreOptions]] = {
    "embed": EmbedFields,
    "predict": PredictOptions,
    "score": ScoreOptions,
}


class JobOptions(EmbedFields, PredictOptions, ScoreOptions):  # type: ignore[misc]
    task: Literal["embed", "predict", "score"] | None = Field(
        None, description="by default `embed`, unless the other options belong to another task"
    )
    format: Literal["h5", "npz", "parquet"] = Field("h5", description="of embeddings")
    key: KeyKind = Field("id", description="what names each embedding in the file")
    dtype: Dtype = "float32"
    skip_invalid: bool = False


class NamedSequence(Strict):
    id: str = ""
    sequence: str
    description: str = ""


AnySequence = Annotated[
    Annotated[str, Tag("text")] | Annotated[NamedSequence, Tag("object")],
    Discriminator(lambda value: "text" if isinstance(value, str) else "object"),
]


class Sequences(BaseModel):
    """Any other field is an option."""

    sequences: list[AnySequence] = Field(min_length=1, fail_fast=True)


class Mutants(BaseModel):
    mutants: list[str] | None = Field(
        None, fail_fast=True, description="like `A24G` or `A1P:D2N`; all, if left out"
    )


class WildType(Mutants):
    sequence: str


class OpenAIRequest(Strict):
    input: str | list[str]
    model: str
    encoding_format: Literal["float", "base64"] | None = None
    user: str | None = None


class Named(BaseModel):
    id: str
    original_id: str
    description: str
    length: int
    notes: list[str]


class ReadProtein(Named):
    sequence: str


class ReadReply(BaseModel):
    proteins: list[ReadProtein]


class EmbeddingResult(Named):
    embedding: list[float] | list[list[float]]


class EmbedReply(BaseModel):
    model: str
    results: list[EmbeddingResult]


class PredictReply(BaseModel):
    model: str
    results: list[Prediction]


class ScoreReply(BaseModel):
    model: str
    mutants: list[str]
    scores: list[float]
    notes: list[str]


class JobProgress(BaseModel):
    fraction: float
    tokens_done: int
    tokens_total: int
    seconds_left: float | None


class JobReply(BaseModel):
    id: str
    status: Status
    task: str
    format: str
    model: str
    records: int
    skipped: int
    residues: int
    notes: dict[str, int] = Field(description="how many records have each note")
    progress: JobProgress
    bytes: int = Field(description="of the quota that the job holds")
    created_at: float
    finished_at: float | None
    error: str | None


class JobList(BaseModel):
    jobs: list[JobReply]


class ErrorDetail(BaseModel):
    code: str
    message: str


class ErrorReply(BaseModel):
    error: ErrorDetail
