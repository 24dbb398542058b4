"""Random programs of nested branches and loops, their values in plain NumPy, and their forms as nets and in ONNX."""
