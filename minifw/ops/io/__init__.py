"""Operators that reach outside the net: files, databases, the terminal and Python functions."""
