"""The methods paragraph: what was done, in the words of a paper, from the records alone."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from raybat.config import BOOTSTRAP_DRAWS, WHOLE_SPLIT, Settings, keys_read
from raybat.config.registry import loss_terms
from raybat.data.store import Store
from raybat.evaluation.comparison import TUNED, Comparison
from raybat.evaluation.protocol import WHOLE, EvaluationSet
from raybat.models.saved import Exposure, ModelConfig
from raybat.search.earlier import FORMAT_1_VALUES
from raybat.search.record import Run
from raybat.search.space import Dimension, Range
from raybat.search.trial import COMPLETED, FAILED
from raybat.terminal import cell, counted, printable

Models = Sequence[tuple[str, ModelConfig]]  # each with its variant
Values = dict[str, Any]  # one model's settings

_OPTIMISERS = {"adamw": "AdamW", "radam": "RAdam"}
_LAYERS = {"all": "all layers", "norm": "only the normalisation layers", "lora": "only low-rank adapters"}
_OBJECTIVE_PARTS = {
    "clean": "clean crops",
    "degraded": "a downscaled and JPEG-compressed copy",
    "swap": "reals with another face blended in",
    "warp": "locally warped reals",
    "mouth": "reals with a resampled mouth",
    "self_blend": "self-blended reals",
    WHOLE_SPLIT: "clean crops and a downscaled and JPEG-compressed copy",
}


def _listed(values: Iterable[Any], joint: str = "and") -> str:
    *first, last = dict.fromkeys(map(cell, values))
    return f"{', '.join(first)} {joint} {last}" if first else last


def _settings(config: ModelConfig) -> Values:
    return FORMAT_1_VALUES | config.settings


def _either(models: Models, value: Callable[[ModelConfig], Any]) -> str:
    """Each value that the models have. If the variants differ in it, their names follow in brackets."""
    owners: dict[str, dict[str, None]] = {}
    for variant, config in models:
        owners.setdefault(cell(value(config)), {})[variant] = None
    if all(own.keys() == dict(models).keys() for own in owners.values()):
        return _listed(owners, "or")
    return _listed((text if [*own] == [text] else f"{text} ({', '.join(own)})" for text, own in owners.items()), "or")


def _splits(store: Store) -> str:
    videos = store.manifest.groupby("split").sequence.nunique()
    train, val, test = (videos.get(name, 0) for name in ("train", "val", "test"))
    how = "its own splits" if store.info.official_splits else "a split that keeps related videos together"
    return f"For {store.name} we used {how}: {train:,} training, {val:,} validation and {test:,} test videos."


def _own_exposures(config: ModelConfig) -> list[Exposure]:
    """One for each training set. After them stand those of the model that it started from."""
    return [config.exposure, *config.exposure.others][: 1 + config.provenance["fingerprint"].count("+")]


def _data(comparison: Comparison, models: Models) -> Iterator[str]:
    def forgeries(*configs: ModelConfig) -> list[str]:
        exposures = (own for config in configs for own in _own_exposures(config))
        return sorted({name for own in exposures for name in own.trained_manipulations} - {"fake"})

    configs, fakes = [config for _, config in models], ""
    if comparison.is_matrix:
        fakes = f", with the fakes of {_listed(forgeries(*configs))} in turn"
    elif forgeries(*configs):
        fakes = f", with the fakes of {_either(models, lambda own: _listed(forgeries(own) or ['no named forgery']))}"
    data = _either(models, lambda config: config.provenance["data"])
    crops = _either(models, lambda config: f"{config.provenance['training_crops']:,}")
    yield f"Detectors were trained on {crops} face crops of {data}{fakes}."
    trained = {own.trained_store for config in configs for own in _own_exposures(config)}
    stores = {scored.set.crops.store.id: scored.set.crops.store for scored in comparison.results.scored}
    yield from (_splits(store) for key, store in stores.items() if key in trained)


def _start(own: Values) -> str:
    return (
        "an earlier detector" if own["init_from"] else "pretrained weights" if own["pretrained"] else "random weights"
    )


def _schedule(own: Values) -> str:
    return Settings(lr_schedule=own["lr_schedule"], lr_step_epochs=own["lr_step_epochs"]).schedule


def _objective(own: Values) -> str:
    return _listed(_OBJECTIVE_PARTS.get(part, part) for part in own["objective"])


def _assigned(own: Values, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={cell(own[key])}" for key in sorted(keys) if key in own)


def _adversaries(own: Values) -> str:
    return _assigned(own, keys_read(own["method"]) - keys_read("plain"))


def _training(models: Models) -> Iterator[str]:
    def either(value: str | Callable[[Values], Any]) -> str:
        return _either(models, lambda config: (value if callable(value) else itemgetter(value))(_settings(config)))

    def any_has(key: str) -> bool:
        return any(_settings(config)[key] for _, config in models)

    epochs, optimiser = either("epochs"), either(lambda own: _OPTIMISERS.get(own["optimiser"], own["optimiser"]))
    yield (
        f"The backbone was {either('backbone')} at {either('image_size')} px, started from {either(_start)}. "
        f"It was trained with the method {either('method')} for {epochs} epoch{'' if epochs == '1' else 's'}, "
        f"by {optimiser} at a peak learning rate of {either('lr')} on a {either(_schedule)} schedule, "
        f"with a weight decay of {either('weight_decay')}. Batches of {either('batch_size')} were half real and "
        f"half fake, with {either(lambda own: own['augmentation'] if own['augment'] else 'no')} augmentation."
    )
    if (layers := either(lambda own: _LAYERS[own["train_layers"]])) != _LAYERS["all"]:
        yield f"Beside the head, {layers} were trained."
    if any_has("self_blend"):
        yield f"Self-blended images made up {either(lambda own: format(own['self_blend'], '.0%'))} of the fakes."
    weights = [term.weight.name for term in loss_terms()]
    if (terms := either(lambda own: _assigned(own, filter(own.get, weights)) or "none")) != "none":
        yield f"Further loss terms: {terms}."
    for variant in dict(models):
        own = (_adversaries(_settings(config)) for name, config in models if name == variant)
        if adversaries := " or else ".join(dict.fromkeys(own)):  # a tuned matrix has several
            yield f"For {variant}, the adversaries had {adversaries}."
    if any_has("average_epochs"):
        yield f"The weights were a moving average over about {either('average_epochs')} epochs."
    yield (
        f"Every choice was made on validation data, by the mean of the frame AUCs on {either(_objective)}. "
        "Calibration and the decision threshold were fixed there too."
    )


def _span(key: str, span: Dimension) -> str:
    if isinstance(span, Range):
        return f"{key} ({span.low:.3g} to {span.high:.3g}{', on a log scale' if span.log else ''})"
    return f"{key} ({_listed(span, 'or')})"


def _search(run: Run, comparison: Comparison) -> Iterator[str]:
    trials = run.searched()
    failed = sum(trial.status == FAILED for trial in trials)
    stopped = sum(trial.status != COMPLETED for trial in trials) - failed
    fate = f"{stopped} stopped early" + (f" and {failed} failed" if failed else "")
    if not comparison.searched:
        each = _listed(Counter((trial.variant, *trial.settings["train_on"]) for trial in trials).values(), "or")
        yield f"Each method was tuned with Optuna in {each} trials (of all, {fate}), and then trained on fresh seeds."
        return
    spans = _listed(_span(key, span) for key, span in run.info.dimensions.items())
    yield f"We searched {spans} with Optuna, in {counted(len(trials), 'trial')} ({fate})."
    if run.chosen().stage == "final":
        yield "The best few settings and the defaults were trained again on fresh seeds, and chosen by their mean."
    chosen = _listed(f"{key}={cell(run.chosen().settings[key])}" for key in run.info.dimensions)
    yield f"The search chose {'' if TUNED in comparison.variants else 'the defaults, '}{chosen}."


def _budget(comparison: Comparison, models: Models, run: Run | None) -> Iterator[str]:
    configs = [config for _, config in models]
    if not run:
        yield "[Add how each model's settings were chosen: the methods.txt of its own run says.]"
    elif run.searched():
        yield from _search(run, comparison)
    seeds = sorted({config.settings["seed"] for config in configs})
    if run and run.info.tuned:
        untuned = [config.settings["method"] for config in configs if config.settings["method"] not in run.info.tuned]
        others = f", and those of {_listed(untuned)} were not tuned" if untuned else ""
        yield f"The settings of {_listed(run.info.tuned)} were chosen by an earlier search{others}."
    own = {variant: tuple(sorted(comparison.seeds(variant))) for variant, _ in models}
    if any(len(one) > 1 for one in own.values()):
        each = "; ".join(f"{_listed(one)} for {variant}" for variant, one in own.items())
        named = _listed(seeds) if len(set(own.values())) == 1 else each
        yield f"We report the mean and standard deviation over the seeds {named}."
    else:
        yield f"Each reported model was trained once, with seed {_listed(seeds, 'or')}."
    hardware = _listed((config.provenance["hardware"] for config in configs), "or")
    versions = _listed(f"{name} {own}" for config in configs for name, own in config.provenance["versions"].items())
    yield f"Each training ran on {hardware}, with {versions}."
    if run:
        yield f"All the trials together took {run.table().worker_seconds.sum() / 3600:.2g} worker-hours."


def _test_set(part: EvaluationSet, videos: Any) -> str:
    fakes = videos.label.sum()
    counts = [f"{len(videos) - fakes:,} real and {fakes:,} fake videos"]
    excluded = part.listed.sequence[part.listed.excluded].nunique()
    if excluded:
        counts.append(f"{excluded:,} more were excluded")
    if (unscored := part.listed.sequence.nunique() - len(videos) - excluded) > 0:
        counts.append(f"{unscored:,} more had no score")
    return f"{'all of' if part.split == WHOLE else 'the test split of'} {part.name} ({'; '.join(counts)})"


def _evaluation(comparison: Comparison, knows_training: bool) -> Iterator[str]:
    results = comparison.results
    parts = {scored.set.name: scored.set for scored in results.scored if scored.is_clean_test}
    videos = results.videos.drop_duplicates(["dataset", "video"])
    if parts:
        sets = _listed(_test_set(part, videos[videos.dataset == name]) for name, part in parts.items())
        yield f"We tested on {sets}."
    if outside := [scored.model.variant for scored in results.scored if not scored.set.training_is_known]:
        yield f"The scores of {_listed(outside)} were computed elsewhere."
    if knows_training:
        yield (
            "A test video was excluded if its footage, or in another data set one of its known identities, "
            "was found in the training or validation data."
        )
    if "frame" in comparison.levels:
        frames = (part.crops.rows.drop_duplicates(["video", "frame"]) for part in parts.values())
        most = max((rows.sequence.value_counts().max() for rows in frames), default=1)
        yield f"A video's score is the mean over its sampled frames, of which there were up to {most}."
    seeds = any(len(comparison.seeds(variant)) > 1 for variant in comparison.variants)
    yield (
        f"95% intervals come from {BOOTSTRAP_DRAWS:,} bootstrap draws of whole groups of related videos"
        f"{', combined with a t interval over the seeds' if seeds else ''}."
    )
    if len(comparison.variants) > 1:
        yield "Differences are paired on the same videos and draws, and not corrected for multiple comparisons."


def methods_paragraph(comparison: Comparison, configs: Sequence[ModelConfig], run: Run | None) -> str:
    """`configs` are those of the models in the tables. Where they differ, every value is given with its variants."""
    variants = {scored.model.trial_id: scored.model.variant for scored in comparison.results.scored}
    models = [(variants[config.trial_id], config) for config in configs]
    sentences = [*_data(comparison, models), *_training(models), *_budget(comparison, models, run)] if models else []
    return printable(" ".join([*sentences, *_evaluation(comparison, bool(configs))]))
