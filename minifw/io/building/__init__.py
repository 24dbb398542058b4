"""What the converters from and to other formats build their nets with."""
