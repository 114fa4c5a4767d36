"""The command line. Each command parses, calls one function, and prints."""

import inspect as signatures
import json
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import raybat
from raybat import config
from raybat.commands.options import FOR_SEVERAL_TRIALS, LIMITS, OPTIONS, is_own_process
from raybat.config import flag
from raybat.errors import RaybatError
from raybat.scoped import interruptible
from raybat.terminal import printable

app = typer.Typer(
    help="Tune deepfake detectors by blur-adversarial training, and measure them on fakes that they never saw.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Data = Annotated[
    list[str] | None,
    Option(metavar="D", help="A store, or a raw data set. Repeat for more. Without it, a new run is the demo."),
]
Out = Annotated[str | None, Option(metavar="RUN", help="The run's folder; by default in RAYBAT_STORAGE, or runs/.")]
ConfigFile = Annotated[str | None, Option("--config", metavar="FILE", help="A YAML file of settings.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. Repeat for more.")]
DryRun = Annotated[bool, Option("--dry-run", help="Time a few steps, and only print what the whole would cost.")]
Images = Annotated[str, Option(metavar="auto|crops|photos", help="Whether images are face crops already.")]
ModelPath = Annotated[str, Argument(metavar="RUN_OR_MODEL", help="A run's folder, for its best model, or a model's.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"raybat {version('raybat')}")
        raise typer.Exit


@app.callback()
def _top(_: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False) -> None:
    pass


def _parameter(name: str) -> signatures.Parameter:
    """A shared option, as Typer reads it. It is None unless it is named."""
    option = OPTIONS[name]
    kind: Any = option.kind
    text = option.help
    if option.default == ():
        kind, text = list[str], f"{text} Repeat for more."
    elif option.default is not None:
        text += f" By default {option.default}." if kind is not bool else " By default it does."
    names = f"{flag(name)}/{flag(f'no_{name}')}" if kind is bool else flag(name)
    annotation = Annotated[kind | None, Option(names, metavar=option.metavar, help=text)]
    return signatures.Parameter(name, signatures.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _count(name: str, text: str, default: int) -> Any:
    return Option(metavar="N", help=f"{text} By default {default}, and at most {LIMITS[name]}.")


def _command(*shared: str, cls: type[TyperCommand] | None = None) -> Callable[[Callable[..., None]], None]:
    """Declare a command whose `**options` are these shared options."""

    def declare(function: Any) -> None:
        signature = signatures.signature(function)
        *own, _ = signature.parameters.values()
        function.__signature__ = signature.replace(parameters=[*own, *map(_parameter, shared)])
        function.__annotations__ = {name: one.annotation for name, one in function.__signature__.parameters.items()}
        app.command(cls=cls)(function)

    return declare


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _named(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's `locals()` as its function takes them: those that were named, with the settings gathered."""
    named = _given(arguments | arguments["options"])
    del named["options"]
    if "config_file" in arguments:
        named["settings"] = config.gather(named.pop("config_file", None), named.pop("assignments", []))
    return named


def _show(result: object) -> None:
    print(printable(str(result)))


def _run(command: Any, arguments: dict[str, Any]) -> None:
    dry = arguments.pop("dry_run")
    _show(raybat.estimate(command, **arguments) if dry else getattr(raybat, command)(**arguments))


@_command("face_model")
def prepare(
    source: Annotated[str, Argument(help="A data set's folder, or a CSV or JSON file that lists it.")],
    out: Annotated[str, Option(metavar="STORE", help="The store's folder.")],
    frames: Annotated[
        int | None, Option(help=f"Frames of each video: {config.TRAIN_FRAMES}, and {config.TEST_FRAMES} for testing.")
    ] = None,
    test_frames: Annotated[int | None, Option(help="Frames of each test video, if not --frames.")] = None,
    splits: Annotated[str | None, Option(metavar="DIR", help="A folder of train.json, val.json, test.json.")] = None,
    ratios: Annotated[str | None, Option(metavar="60,20,20", help="For a set with no splits of its own.")] = None,
    seed: Annotated[int, Option(help="Seeds those splits.")] = 0,
    crop_size: Annotated[int, Option(help="Side of a face crop, in pixels.")] = config.CROP_SIZE,
    images: Images = "auto",
    decoder: Annotated[str, Option(metavar="pyav|decord", help="The video reader.")] = "pyav",
    time_limit: Annotated[float, Option(help="Seconds after which a file is skipped.")] = config.FILE_SECONDS,
    **options: Any,
) -> None:
    """Cut a data set's faces into a store. Repeat it to resume, or to add new files."""
    _show(f"Store: {raybat.prepare(**_named(locals())).place}")


@app.command()
def inspect(
    store: str,
    sheet: Annotated[str | None, Option(metavar="FILE", help="The contact sheet; by default in the store.")] = None,
) -> None:
    """Audit a store: counts, skipped files, duplicates, shortcuts."""
    _show(raybat.inspect(store, sheet))


@_command(*(name for name in OPTIONS if name not in FOR_SEVERAL_TRIALS))
def train(
    data: Data = None,
    out: Out = None,
    config_file: ConfigFile = None,
    assignments: Assignments = None,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Train one detector, and evaluate it."""
    _run("train", _named(locals()))


@_command(*OPTIONS)
def tune(
    data: Data = None,
    out: Out = None,
    space: Annotated[str | None, Option(metavar="FILE", help="A search space; by default the method's own.")] = None,
    trials: Annotated[int | None, _count("trials", "How many trials in all. Raise it to go on.", config.TRIALS)] = None,
    top_k: Annotated[int | None, _count("top_k", "How many of the best trials are evaluated.", config.TOP_K)] = None,
    confirm: Annotated[
        int | None, Option(metavar="SEEDS", help="Train those and the defaults on fresh seeds, and choose by the mean.")
    ] = None,
    start_from: Annotated[str | None, Option(metavar="RUN", help="An earlier search, to learn from.")] = None,
    config_file: ConfigFile = None,
    assignments: Assignments = None,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Search hyperparameters, and evaluate the best trials. Repeat it to resume."""
    _run("tune", _named(locals()))


@_command(*OPTIONS)
def compare(
    data: Data = None,
    out: Out = None,
    methods: Annotated[
        str | None,
        Option(
            metavar="a,b,c",
            help=f"Of {', '.join(config.METHODS)}. By default {config.COMPARED_METHODS}. "
            "NAME=METHOD is a variant, which --set NAME.KEY=VALUE changes.",
        ),
    ] = None,
    seeds: Annotated[int | None, _count("seeds", "How many seeds each method is trained with.", config.SEEDS)] = None,
    tuned: Annotated[list[str] | None, Option(metavar="RUN", help="A search whose winner gives the settings.")] = None,
    tune_trials: Annotated[int | None, Option(metavar="N", help="First search each method with N trials.")] = None,
    matrix: Annotated[bool | None, Option("--matrix", help="Train on each manipulation, and test on all.")] = None,
    config_file: ConfigFile = None,
    assignments: Assignments = None,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Compare methods with plain training, over several seeds."""
    _run("compare", _named(locals()))


@app.command()
def status(run: str) -> None:
    """Show a live or finished run, from its files alone."""
    _show(raybat.status(run))


class _ManyData(TyperCommand):
    """`--data A B` is `--data A --data B`, where the parser would take B for another model."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows_data = words[-2:-1] == ["--data"] or (words and words[-1].startswith("--data="))
            words += ["--data", word] if follows_data and not word.startswith("-") else [word]
        return super().parse_args(ctx, words)


@_command("robustness", "faces", "face_model", "plugins", cls=_ManyData)
def evaluate(
    models: Annotated[list[str], Argument(metavar="RUN_OR_MODEL_OR_CSV", help="Several are compared in pairs.")],
    data: Annotated[list[str], Option(metavar="D...", help="Stores or raw data sets.")],
    out: Annotated[str, Option(metavar="DIR", help="For the scores, the metrics and the report.")],
    **options: Any,
) -> None:
    """Evaluate runs, models or other detectors' scores on data sets."""
    _show(raybat.evaluate(models, data, out, **_given(options)))


@_command("face_model", "plugins")
def predict(
    model: ModelPath,
    paths: Annotated[list[str], Argument(metavar="FILE_OR_FOLDER", help="Videos and images, or folders of them.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the score of each face in each frame.")] = False,
    explain: Annotated[bool, Option("--explain", help="Write a picture for each file, into --out.")] = False,
    out: Annotated[str, Option(metavar="DIR", help="Where --explain writes.")] = "explanations",
    frames: Annotated[int, Option(help="Frames of each video.")] = config.TEST_FRAMES,
    images: Images = "auto",
    **options: Any,
) -> None:
    """Score videos and images. The exit status is 1 if no file could be read."""
    from raybat.inference.prediction import as_table

    folder = out if explain else None
    found = raybat.predict(model, paths, frames=frames, images=images, explain=folder, **_given(options))
    _show(json.dumps([one.as_dict() for one in found], indent=1) if as_json else as_table(found))
    raise typer.Exit(all(one.error for one in found))


@_command("plugins")
def export(
    model: ModelPath, out: Annotated[str, Option(metavar="FILE.onnx", help="The file to write.")], **options: Any
) -> None:
    """Write a model as ONNX, with a free batch size."""
    _show(f"Wrote {raybat.export(model, out, **_given(options))}")


@_command("face_model")
def doctor(
    storage: Annotated[str | None, Option(metavar="DIR", help="Where runs go; by default RAYBAT_STORAGE.")] = None,
    data: Annotated[list[str] | None, Option(metavar="STORE", help="A store that must fit. Repeat for more.")] = None,
    workers: Annotated[int, Option(metavar="N", help="First start N workers, where a cluster scales from zero.")] = 0,
    **options: Any,
) -> None:
    """Check this machine, or every node of a cluster. The exit status is 1 if a check fails."""
    diagnosis = raybat.doctor(**_named(locals()))
    _show(diagnosis)
    raise typer.Exit(not diagnosis.passed)


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


def main(arguments: Sequence[str] | None = None) -> None:
    """Progress goes to standard error, and results to standard output."""
    handler, log = logging.StreamHandler(), logging.getLogger("raybat")
    handler.setFormatter(_PlainText())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    is_own_process.set(arguments is None)
    try:
        with interruptible():
            app(arguments, prog_name="raybat")
    except (RaybatError, OSError) as error:
        log.error("Error: %s", error)
        sys.exit(1)
