"""Values as people write them, and pydantic's complaints as people read them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from raybat.errors import brief


def parse_number(value: Any) -> Any:
    """Read `0.25/255` as people write pixel budgets. Pydantic checks everything else."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str) and "/" in value:
        top, _, bottom = value.partition("/")
        if float(bottom) == 0:
            raise ValueError("division by zero")
        return float(top) / float(bottom)
    return value


def split_names(value: Any) -> Any:
    """`a, b` is the list of a and b."""
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def flag(name: str) -> str:
    """The command line's option for a keyword."""
    return "--plugin" if name == "plugins" else "--" + name.replace("_", "-")


def any_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def parse_auto_or_bool(value: Any) -> Any:
    if any_case(value) == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(any_case(value))
    except ValidationError:
        raise ValueError("must be auto, true or false") from None


AutoOrBool = Annotated[Literal["auto"] | bool, BeforeValidator(parse_auto_or_bool)]
Number = Annotated[float, BeforeValidator(parse_number)]
Whole = Annotated[int, BeforeValidator(parse_number)]


def explain(error: ValidationError, key: str = "") -> str:
    """Pydantic's first complaint, as one short line that names the key and the value."""
    first = error.errors()[0]
    key = key or brief(".".join(map(str, first["loc"])))
    cause = brief(first["msg"].removeprefix("Value error, ").replace("Input should", "should"), 200)
    if first["type"] == "missing":
        return f"{key} is missing"
    return f"{key}={brief(first['input'])}: {cause}" if key else cause
