"""The forms that the compiler works on: expressions, stages, and what a kernel must state."""
