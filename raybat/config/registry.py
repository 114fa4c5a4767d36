"""What an adversary, a loss term and a method declare, and the tables that `raybat.register` keeps them in."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from raybat.config.defaults import MAX_KERNEL_SIZE
from raybat.config.values import any_case, explain, parse_number

Gradient = Literal["loss", "boundary"] | None


@dataclass(frozen=True)
class Setting:
    """A setting that can be set, searched and logged. Code reads it as `settings.NAME`.

    Args:
        name: its key, in lower case.
        default: a float, an int, a bool or a str. It gives the type, so write `1.0` where fractions are allowed.
        description: one sentence.
        unit: such as `pixels`.
        gt: values must lie above this.
        ge: values must be at least this.
        le: values must be at most this.
        choices: the values that it may take. A str may be given in any case.
        check: says whether a value is accepted. It may raise ValueError instead, with its reason.
        search: what `tune` tries by default, as in a space's file: a list, or a dict of low, high, log and step.
    """

    name: str
    default: float | int | bool | str
    description: str
    _: KW_ONLY
    unit: str = ""
    gt: float | None = None
    ge: float | None = None
    le: float | None = None
    choices: Sequence[Any] = ()
    check: Callable[[Any], Any] = lambda value: True
    search: dict[str, Any] | list[Any] | None = None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        kind: Any = type(self.default)
        if kind in (int, float):
            bounds = Field(gt=self.gt, ge=self.ge, le=self.le, allow_inf_nan=False)
            kind = Annotated[kind, bounds, BeforeValidator(parse_number)]
        return TypeAdapter(Annotated[kind, AfterValidator(self._chosen), AfterValidator(self._checked)])

    def _chosen(self, value: Any) -> Any:
        if not self.choices or value in self.choices:
            return value
        for choice in self.choices:
            if any_case(choice) == any_case(value):
                return choice
        *others, last = map(repr, self.choices)
        raise ValueError(f"should be {', '.join(others)} or {last}" if others else f"should be {last}")

    def _checked(self, value: Any) -> Any:
        # A check that only raises returns None for the default too. From another, such as re.match, None means no.
        if not self.check(value) and self.check(self.default) is not None:
            raise ValueError("its check refuses it")
        return value

    def parse(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            raise ValueError(explain(error, self.name)) from None


def _odd(size: int) -> None:
    if size % 2 == 0:
        raise ValueError("must be odd")


# The step blurs, and the trainer updates the generators, so these do not belong to any one adversary.
BLUR_SETTINGS = (
    Setting("kernel_size", 9, "Side of the blur kernel. Odd.", unit="pixels", ge=3, le=MAX_KERNEL_SIZE, check=_odd),
    Setting("blur_init", 0.6, "The blur's starting sigma.", unit="pixels", gt=0),
    Setting("blur_range", 4.0, "Sigma stays within this factor of `blur_init`.", gt=1),
)
GENERATOR_LR = Setting("generator_lr", 2e-3, "The generators' highest learning rate.", gt=0)


@dataclass(frozen=True)
class Adversary:
    """Changes the images, after the blur if the method has one. The detector then learns from the changed images.

    Args:
        name: its loss is logged as `loss/NAME`.
        perturb: `(anchor, target, settings)` to the changed images. `anchor` is the pass that it starts from.
        gradient: what `anchor.gradient` holds. `loss` is the gradient of that pass's loss, which costs nothing.
            `boundary` points toward the decision boundary, and uses no label. A function of the settings may choose.
        loss: `(logits, anchor, settings)` to the loss of the changed images. By default, cross-entropy.
        settings: those that it reads.
        method: the name of the method that trains against it alone. By default, its own name.
    """

    name: str
    perturb: Callable[..., Any]
    _: KW_ONLY
    gradient: Gradient | Callable[[Any], Gradient] = None
    loss: Callable[..., Any] | None = None
    settings: Sequence[Setting] = ()
    method: str = ""

    @property
    def all_settings(self) -> list[Setting]:
        return list(self.settings)


@dataclass(frozen=True)
class BlurAdversary:
    """Chooses how much each pixel is blurred. The detector then learns from the blurred images.

    Args:
        name: how a `Method` names it.
        draw: `(images, target, settings)` to a map of 1/sigma, [N, 1, H, W].
        generators: `(settings)` to a module that learns to raise the detector's loss. `target.generate` calls it.
        settings: those that it reads, besides `kernel_size`, `blur_init`, `blur_range` and `generator_lr`.
        method: the name of the method that trains against it alone. By default, its own name.
    """

    name: str
    draw: Callable[..., Any]
    _: KW_ONLY
    generators: Callable[[Any], Any] | None = None
    settings: Sequence[Setting] = ()
    method: str = ""

    @property
    def all_settings(self) -> list[Setting]:
        return [*BLUR_SETTINGS, *([GENERATOR_LR] if self.generators else []), *self.settings]


@dataclass(frozen=True)
class LossTerm:
    """A further term in the loss of the clean images, for every method.

    Args:
        name: it is logged as `loss/NAME`.
        compute: `(clean, settings)` to a scalar. `clean` has the `images`, `labels`, `logits` and `features`.
        weight: the setting that multiplies it. At 0 it is not computed.
        settings: the others that it reads.
    """

    name: str
    compute: Callable[..., Any]
    _: KW_ONLY
    weight: Setting
    settings: Sequence[Setting] = ()

    @property
    def all_settings(self) -> list[Setting]:
        return [self.weight, *self.settings]


@dataclass(frozen=True)
class Method:
    """A blur adversary, and a second adversary that starts from the blurred images.

    Args:
        name: what the setting `method` takes.
        blur: the name of a `BlurAdversary`.
        second: the name of an `Adversary`.
    """

    name: str
    blur: str | None = None
    second: str | None = None

    @property
    def adversaries(self) -> list[Adversary | BlurAdversary]:
        return [PARTS[name] for name in (self.blur, self.second) if name]


PARTS: dict[str, Any] = {}  # adversaries and loss terms, which share the names under loss/
METHODS: dict[str, Method] = {}


def loss_terms() -> list[LossTerm]:
    return [part for part in PARTS.values() if isinstance(part, LossTerm)]


def active_loss_terms(settings: Any) -> list[LossTerm]:
    return [term for term in loss_terms() if getattr(settings, term.weight.name)]


def declared_settings(method: str | None = None) -> dict[str, Setting]:
    """Those that one method reads, or all of them. Of several `epsilon`s, the first stands for all."""
    declared: dict[str, Setting] = {}
    for part in [*METHODS[method].adversaries, *loss_terms()] if method else PARTS.values():
        for setting in part.all_settings:
            declared.setdefault(setting.name, setting)
    return declared
