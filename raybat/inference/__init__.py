"""Put a trained detector to use: predict, explain, export. Nothing here needs Ray."""
