"""What `agent extract` leaves beside the problems, for `agent assemble`."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from agent.errors import UserError
from problems.spec import ProblemRef
from sandbox.models.messages import Extraction

MANIFEST = "model.json"


class ModelManifest(BaseModel):
    extraction: Extraction
    model: ProblemRef  # the model file, and the modules that it imports from its folder
    origin: str = ""  # the model file's own path; empty for `hf:ID`
    swaps: dict[str, dict[str, Any]]  # by problem: how its modules' calls map to its arguments

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier version wrote it, which did not record the settings that a module reads."""
        return any("reads" not in call for swap in self.swaps.values() for call in swap["calls"])

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / MANIFEST
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}. Give a folder that `agent extract` wrote") from None
        except ValidationError:
            raise UserError(f"{path} is damaged, or is not from `agent extract`. Extract the model again") from None
