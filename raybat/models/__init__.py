"""The detector and the blur generators."""
