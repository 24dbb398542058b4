"""From a net and the values of its inputs to a plan that runs, and from a run to the blobs that it did not store."""
