"""The layers of neural nets, and their losses."""
