"""From the files of a data set to a store of face crops, and from the store to batches."""
