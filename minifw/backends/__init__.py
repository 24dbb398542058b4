"""Memory, threads and kernels for each kind of device. `interface.py` says what each must offer."""
