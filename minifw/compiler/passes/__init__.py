"""Functions from expressions to stages, and from stages to better ones. `pipeline.py` has their order."""
