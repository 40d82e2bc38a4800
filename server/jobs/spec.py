"""What a job is: everything that decides its output."""

import dataclasses
import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lozenge.model.errors import LozengeError
from lozenge.model.operations import OPERATIONS, Embed, ModelIdentity, Operation
from lozenge.model.options import KeyKind
from lozenge.model.tasks import Task
from lozenge.server.formats.outputs import FORMATS, Attributes, Dtype

# Of the spec, the index and the shards together.
WORK_VERSION = 1


@dataclass(frozen=True)
class JobSpec:
    operation: Operation
    model: ModelIdentity
    format: str
    input_digest: str = ""
    key: KeyKind = "id"
    dtype: Dtype = "float32"
    skip_invalid: bool = False

    @property
    def task_name(self) -> str:
        return next(name for name, kind in OPERATIONS.items() if isinstance(self.operation, kind))

    def to_json(self) -> str:
        return json.dumps(
            {"version": WORK_VERSION, "task": self.task_name, **dataclasses.asdict(self)}, sort_keys=True
        )

    @classmethod
    def from_json(cls, text: str) -> "JobSpec":
        stored = json.loads(text)
        if stored.pop("version") != WORK_VERSION:
            raise LozengeError("this work was saved by a newer Lozenge; upgrade to finish it")
        operation = OPERATIONS[stored.pop("task")](**stored.pop("operation"))
        return cls(operation, ModelIdentity.from_dict(stored.pop("model")), **stored)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:20]

    @property
    def attributes(self) -> Attributes:
        if isinstance(self.operation, Embed):
            return self.operation.attributes(self.model) | {"dtype": self.dtype, "key": self.key}
        return dataclasses.asdict(self.operation)

    @property
    def value_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    def output_bytes(self, task: Task[Any]) -> int:
        """About what this task's record adds to the output; seldom less."""
        format_, protein = FORMATS[self.format], task.protein
        values = task.shape[0] * format_.row_bytes or math.prod(task.shape) * self.value_bytes
        return values + format_.record_bytes + 3 * len(protein.id) + len(protein.description)
