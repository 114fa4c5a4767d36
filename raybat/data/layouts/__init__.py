"""From a data set's files, in whatever arrangement, to labelled sources. `reading.read_tree` is the way in."""
