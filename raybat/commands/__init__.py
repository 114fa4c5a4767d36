"""What each command does, from its request to its result. Ray is reached only through `cluster`."""
