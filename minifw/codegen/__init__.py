"""A small vector language in Python, compiled through LLVM."""
