"""Training batches: which crops each step takes, how they are assembled, and the processes that load them."""
