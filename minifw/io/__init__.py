"""Exporting and importing models, and drawing nets."""
