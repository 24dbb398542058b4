"""From array functions to stages. It knows arrays, and nothing of nets, operators or any one device."""
