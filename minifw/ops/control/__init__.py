"""Operators that run nets of their own."""
