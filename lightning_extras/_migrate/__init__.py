"""All that the package knows of earlier releases: their checkpoints, and the objects that they pickled whole."""
