"""Messages, and arrays and arguments to and from them."""
