"""Everything that imports Ray: start-up, Train, Tune, and the fan-out of preparing and scoring."""
