"""Making an int8 model from a float one. `procedure.py` has the steps in order."""
