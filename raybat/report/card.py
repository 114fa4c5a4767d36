"""The model card that travels with a model's folder."""

import textwrap

from raybat import terminal
from raybat.evaluation.results import Results
from raybat.models.saved import read_config
from raybat.report.formats import markdown_text
from raybat.report.tables import cross_dataset
from raybat.storage import Location


def model_card(folder: Location, results: Results) -> str:
    config = read_config(folder)
    facts, own = config.provenance, results.metrics[results.metrics.trial_id == config.trial_id]
    forgeries = {name for own in (config.exposure, *config.exposure.others) for name in own.trained_manipulations}
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    fakes = markdown_text(", ".join(sorted(forgeries)) or "self-blends only")
    table = cross_dataset(own)
    card = f"""# Deepfake detector: {config.backbone}, trained with {config.settings["method"]}

It gives a face crop a probability of being fake. It was trained with raybat on {facts["training_crops"]} crops of
{markdown_text(facts["data"])} (forgeries: {fakes}), and is epoch
{config.epoch} of {config.trial_id}, chosen on validation data alone.

## Use

    raybat predict THIS_FOLDER FILE_OR_FOLDER...

Input is an aligned face as RGB in [0, 1], resized to {config.image_size} px. A score of {config.threshold:.3f} or more
is called fake. `config.json` holds the calibration, the normalisation and every setting.

## Measured

{table.title}:

{textwrap.indent(terminal.table(table.header, table.rows), "    ")}

## Limits

A score is not proof. It is calibrated for data like the validation split, with real and fake equally likely. On other
forgeries, cameras or compression, expect no more than the cross-dataset rows. The model has not been tested for equal
error rates across groups of people. The terms of its training data may restrict its use.

## Provenance

{textwrap.indent(facts.get("command", ""), "    ")}

Data fingerprint {facts["fingerprint"]}; {facts["hardware"]}; {versions}.
"""
    return terminal.printable(card)
