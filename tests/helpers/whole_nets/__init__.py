"""Seeded random nets of every operator, and what must hold for them. `tests/fuzz_nets.py` runs a range of seeds."""
