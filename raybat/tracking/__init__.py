"""Views of a run for TensorBoard and for experiment trackers."""
