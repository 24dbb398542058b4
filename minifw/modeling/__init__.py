"""Models: layers with their parameters, and the operators that train them."""
