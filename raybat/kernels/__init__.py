"""The blur operator, and the fast layers for a CPU."""
