"""How a step is executed: eagerly, compiled, or as a CUDA graph. A probe verifies each mode before it is used."""
