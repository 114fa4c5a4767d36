"""Your own Ray Tune script around raybat's trainable: python examples/own_tuner.py DATA OUT [KEY=VALUE]..."""

import os
import sys

from ray import tune

import raybat

data, out, *assignments = sys.argv[1:]
settings = dict(assignment.split("=") for assignment in assignments)

with raybat.ray_session():  # or your own ray.init()
    tuner = tune.Tuner(
        raybat.trainable(data, out, settings=settings, gpus_per_worker=0),
        param_space={"blur_init": tune.grid_search([0.5, 1.5])},
        tune_config=tune.TuneConfig(metric="objective", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=os.path.abspath(out),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # the trainable keeps its own
        ),
    )
    best = tuner.fit().get_best_result(scope="all")
print(f"Best: {best.config}. Its model is in {out}/trials/{best.metrics['trial_id']}/")
