"""`register`, which adds adversaries, methods and loss terms, and the loading of the users' files that call it."""

import hashlib
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from raybat.config.registry import (
    METHODS,
    PARTS,
    Adversary,
    BlurAdversary,
    LossTerm,
    Method,
    Setting,
    declared_settings,
)
from raybat.config.settings import Settings
from raybat.errors import RaybatError, brief, unknown
from raybat.storage import PathLike

_OWN_LOSSES = ("clean", "blurred")
# These stand beside the settings, in a trial's config or in the table of trials.
_OWN_KEYS = {"preset", "trial", "trial_id", "status", "variant", "repeats", "reason"}
_OWN_KEYS |= {"objective", "epoch", "best_epoch", "worker_seconds"}


def register(declaration: Adversary | BlurAdversary | LossTerm | Method) -> None:
    """Add an adversary, a loss term or a method to this process. An adversary is a method by itself, too.

    Args:
        declaration: an `Adversary`, a `BlurAdversary`, a `LossTerm` or a `Method`. Its names must be new.
    """
    if isinstance(declaration, Method):
        _check_method(declaration)
        METHODS[declaration.name] = declaration
        return
    if not isinstance(declaration, Adversary | BlurAdversary | LossTerm):
        raise RaybatError(f"register takes an Adversary, BlurAdversary, LossTerm or Method, not {brief(declaration)}.")
    name = declaration.name
    _check_name("adversary or loss term", name, [*PARTS, *_OWN_LOSSES])
    _check_arguments(declaration)
    for setting in declaration.all_settings:
        _check_setting(setting, declaration)
    gradient = getattr(declaration, "gradient", None)
    if not callable(gradient) and gradient not in (None, "loss", "boundary"):
        raise unknown("gradient", str(gradient), ["loss", "boundary"])
    if not isinstance(declaration, LossTerm):
        method = declaration.method or name
        _check_name("method", method, METHODS)
        METHODS[method] = Method(method, second=name) if isinstance(declaration, Adversary) else Method(method, name)
    PARTS[name] = declaration


def _check_name(kind: str, name: str, taken: Iterable[str]) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", str(name)):
        raise RaybatError(f"The {kind} '{brief(name)}' needs a name of lower-case letters, digits and underscores.")
    if name in taken:
        raise RaybatError(f"The {kind} '{name}' exists already. Choose another name.")


def _check_arguments(part: Adversary | BlurAdversary | LossTerm) -> None:
    if isinstance(part, LossTerm) and not isinstance(part.weight, Setting):
        raise RaybatError(f"The weight of '{part.name}' must be a Setting, not {brief(part.weight)}.")
    if not (isinstance(part.settings, list | tuple) and all(isinstance(one, Setting) for one in part.settings)):
        raise RaybatError(f"The settings of '{part.name}' must be a list, with a Setting for each.")
    for argument in ("perturb", "draw", "compute", "loss", "generators"):
        given = getattr(part, argument, None)
        is_module = hasattr(given, "state_dict") and not isinstance(given, type)
        if given is not None and (not callable(given) or (argument == "generators" and is_module)):
            raise RaybatError(f"{argument}= of '{part.name}' must be a function, not a {type(given).__name__}.")


def _check_setting(setting: Setting, owner: Adversary | BlurAdversary | LossTerm) -> None:
    taken = {*Settings.model_fields, *dir(Settings), *_OWN_KEYS}
    taken |= {name for name, known in declared_settings().items() if known != setting}
    if not isinstance(owner, LossTerm) and isinstance(setting.default, float):
        taken.discard("epsilon")  # each adversary gives it its own unit
    _check_name("setting", setting.name, taken)
    if type(setting.default) not in (float, int, bool, str):
        raise RaybatError(f"The default of {setting.name} must be a float, an int, a bool or a str.")
    if isinstance(setting.choices, str):
        raise RaybatError(f"The choices of {setting.name} must be a list.")
    try:
        setting.parse(setting.default)
    except ValueError as error:
        raise RaybatError(f"The default {error}") from None


def _check_method(method: Method) -> None:
    _check_name("method", method.name, METHODS)
    for name, kind in ((method.blur, BlurAdversary), (method.second, Adversary)):
        known = [part.name for part in PARTS.values() if isinstance(part, kind)]
        if name and name not in known:
            raise unknown(kind.__name__, name, known)
    if sum(setting.name == "epsilon" for adversary in method.adversaries for setting in adversary.all_settings) > 1:
        raise RaybatError(f"{method.blur} and {method.second} both read epsilon, each in its own unit.")


@dataclass(frozen=True)
class Plugin:
    path: str  # absolute
    name: str  # the file's, such as tint.py
    sha256: str

    @property
    def module(self) -> str:
        return "raybat_plugin_" + re.sub(r"\W", "_", self.name.removesuffix(".py"))


_LOADED: dict[Plugin, tuple[set[str], set[str]]] = {}  # with the parts and the methods that each registered


def loaded_plugins() -> list[Plugin]:
    """This process's plugins, in the order of loading. A `Settings` holds the keys of all, so a worker needs all."""
    return list(_LOADED)


@contextmanager
def using_plugins(paths: PathLike | Iterable[PathLike] | None) -> Iterator[None]:
    """Loaded for one command only, or a loss term would join the next one unasked."""
    before = loaded_plugins()
    try:
        load_plugins(paths or ())
        yield
    finally:
        for plugin in set(loaded_plugins()) - set(before):
            unload_plugin(plugin)


@contextmanager
def naming_plugins() -> Iterator[None]:
    """An error that arose in a plugin's code becomes a RaybatError with its file and line."""
    try:
        yield
    except Exception as error:
        names = {plugin.path: plugin.name for plugin in _LOADED}
        origins = filter(None, [error, error.__context__])  # it may have been reworded on its way here
        frames = [frame for origin in origins for frame in traceback.extract_tb(origin.__traceback__)]
        if not (own := [frame for frame in frames if frame.filename in names]):
            raise
        cause = error if isinstance(error, RaybatError) else f"{type(error).__name__}: {brief(error, 200)}"
        raise RaybatError(f"Plugin {names[own[-1].filename]}, line {own[-1].lineno}: {cause}") from None


def load_plugins(paths: PathLike | Iterable[PathLike]) -> list[Plugin]:
    """Run each file in this process, unless the same content has run already.

    Args:
        paths: Python files. One that has the name of a loaded plugin, as after an edit, takes that one's place.
    """
    sources = dict(map(_read, [paths] if isinstance(paths, str | os.PathLike) else paths))
    named: dict[str, Plugin] = {}
    for plugin in sources:
        if (other := named.setdefault(plugin.module, plugin)).sha256 != plugin.sha256:
            raise RaybatError(f"The plugins {other.path} and {plugin.path} have the same name. Rename one.")
    for plugin, source in sources.items():
        if plugin.sha256 not in {loaded.sha256 for loaded in _LOADED}:
            _load(plugin, source)
    return list(sources)


def unload_plugin(plugin: Plugin) -> None:
    """Forget what a loaded plugin registered with raybat. timm offers no way to forget a backbone."""
    parts, methods = _LOADED.pop(plugin)
    for name in parts:
        del PARTS[name]
    for name in methods:
        METHODS.pop(name, None)


def _read(path: PathLike) -> tuple[Plugin, bytes]:
    file = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        source = file.read_bytes()
    except OSError as error:
        raise RaybatError(f"Cannot read the plugin {path}: {error.strerror}.") from None
    return Plugin(str(file), file.name, hashlib.sha256(source).hexdigest()), source


def _load(plugin: Plugin, source: bytes) -> None:
    for earlier in [loaded for loaded in _LOADED if loaded.module == plugin.module]:
        unload_plugin(earlier)
    parts, methods = set(PARTS), set(METHODS)
    try:
        try:
            _run(plugin, source)
        finally:
            _LOADED[plugin] = PARTS.keys() - parts, METHODS.keys() - methods
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        unload_plugin(plugin)
        raise RaybatError(_fault(plugin, error)) from None


def _run(plugin: Plugin, source: bytes) -> None:
    module = sys.modules[plugin.module] = ModuleType(plugin.module)  # timm and dataclasses look it up there
    module.__file__ = plugin.path
    timm = sys.modules.get("timm")
    own_backbones = timm.list_models(module=plugin.module) if timm else []  # from before an edit
    with warnings.catch_warnings():  # timm only warns when a backbone takes another's name
        warnings.filterwarnings("error", "Overwriting .* in registry")
        for name in own_backbones:
            warnings.filterwarnings("ignore", f"Overwriting {name} in registry")
        exec(compile(source, plugin.path, "exec", dont_inherit=True), vars(module))


def _fault(plugin: Plugin, error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin.path]
    cause = brief(error, 200) if isinstance(error, RaybatError) else f"{type(error).__name__}: {brief(error, 200)}"
    if isinstance(error, SyntaxError) and not lines:
        lines, cause = [error.lineno or 1], error.msg
    if isinstance(error, UserWarning) and (clash := re.match(r"Overwriting (\S+) in registry", str(error))):
        cause = f"The backbone '{clash[1]}' exists already. Choose another name."
    return f"Plugin {plugin.path}, line {lines[-1] if lines else 1}: {cause}"
