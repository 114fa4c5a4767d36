"""What `raybat doctor` checks on each machine. None of it knows of Ray."""
