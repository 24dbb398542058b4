"""Running an array function on symbolic arrays, so that it leaves expressions in place of numbers."""
