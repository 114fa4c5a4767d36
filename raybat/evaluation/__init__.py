"""Scoring crops, clean and damaged, and turning scores into metrics with intervals."""
