"""Each benchmark times raybat and its baseline in turn, in one run. `python -m benchmarks` runs the quick ones."""
