"""`run.json`: what a run was asked to do, and what must stay the same for it to resume."""

import shlex
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator, model_serializer, model_validator

from raybat.config import flag
from raybat.errors import RaybatError, check_format
from raybat.search.space import Dimension, dump_dimensions, load_dimensions
from raybat.storage import Location

FORMAT = 2
RUN = "run.json"

Command = Literal["train", "tune", "compare"]


def _on_disk(name: str) -> str:
    return name if name in ("command", "settings") else flag(name)


class Invariants(BaseModel, alias_generator=_on_disk, validate_by_name=True, serialize_by_alias=True):
    """On disk it is flat: the options under their flags, and the settings beside them."""

    command: Command
    workers: int = Field(ge=1)
    data: str  # tells the fingerprint
    select_on: list[str]  # manipulations, and the fingerprints of data sets
    methods: list[str] | None = None
    seeds: int | None = None
    start_from: str | None = None
    matrix: bool | None = None
    tune_trials: int | None = None
    plugins: dict[str, str] | None = None  # each file's name, and its SHA-256
    settings: dict[str, Any]  # a comparison's keys are `method.key`, and a searched key holds its range or choices

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, flat: Any) -> Any:
        if not isinstance(flat, dict) or "--workers" not in flat:
            return flat
        options = {key: value for key, value in flat.items() if key == "command" or key.startswith("--")}
        return options | {"settings": {key: value for key, value in flat.items() if key not in options}}

    @model_serializer(mode="wrap")
    def _flat(self, dump: Any) -> dict[str, Any]:
        fields = {key: value for key, value in dump(self).items() if value is not None}
        settings = fields.pop("settings")
        return fields | settings


class Lesson(BaseModel):
    """How some searched values did: 0 is the best rank, and 1 the worst."""

    settings: dict[str, Any]
    rank: float


class RunInfo(BaseModel, validate_by_name=True, serialize_by_alias=True):
    format: int = FORMAT
    invariants: Invariants = Field(validation_alias="identity", serialization_alias="identity")
    trials: int = Field(ge=1)  # without those of `confirm`
    space: dict[str, Any]  # empty, but for a search
    spaces: dict[str, dict[str, Any]] = {}  # of each variant, in a comparison that searches
    methods: list[str] = Field(min_length=1)  # the variants' names
    rungs: list[int] = [2 * 3**power for power in range(8)]  # format 1 had these
    prune_factor: int = Field(default=3, ge=2)
    confirm: int = Field(default=0, ge=0)  # seeds
    tuned: list[str] = []  # the methods of a comparison whose settings came from an earlier search
    prior: list[Lesson] = []  # from the search that it started from, best first
    concurrent: int = Field(default=1, ge=1)  # trials at a time, when it last ran
    top_k: int = Field(ge=1)
    repeat: str  # the command line that repeats or resumes the run
    runtime: dict[str, Any] = {}  # the latest values of the settings that may change
    weights_sha256: dict[str, str] = {}  # of each file that `backbone_weights` names
    finished: bool = False

    @field_validator("space")
    @classmethod
    def _ranges_and_choices(cls, space: dict[str, Any]) -> dict[str, Any]:
        if not all(entry and isinstance(entry, dict | list) for entry in space.values()):
            raise ValueError("expected ranges and choices")
        return dump_dimensions(load_dimensions(space))

    @field_validator("spaces")
    @classmethod
    def _each_a_space(cls, spaces: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return {name: cls._ranges_and_choices(space) for name, space in spaces.items()}

    @field_validator("repeat")
    @classmethod
    def _command_line(cls, line: str) -> str:
        shlex.split(line)
        return line

    @property
    def dimensions(self) -> dict[str, Dimension]:
        return load_dimensions(self.space)

    def named(self, option: str) -> list[str]:
        """The values that the run's command gave this option."""
        return [value for word, value in pairwise(shlex.split(self.repeat)) if word == option]


def validated[Record: BaseModel](model: type[Record], content: Any, file: Location) -> Record:
    """The content of one of a run's JSON files, or an error that names the file."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{key}: " for key in first["loc"])
        raise RaybatError(f"{file} is damaged: {where}{first['msg']}.") from None


def is_run(place: Location) -> bool:
    return (place / RUN).exists()


def read_info(place: Location) -> RunInfo:
    if not is_run(place):
        raise RaybatError(f"{place} is not a run: it has no {RUN}.")
    content = (place / RUN).read_json()
    if isinstance(content, dict) and "format" in content:
        check_format(content["format"], FORMAT, place / RUN)
    return validated(RunInfo, content, place / RUN)


def write_info(place: Location, info: RunInfo) -> None:
    (place / RUN).write_json(info.model_dump())
