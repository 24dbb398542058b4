"""An ONNX model on the other inference runtimes, as functions from a NumPy array, or a dict of several, to an array."""

import sys

sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # its usage reporting starts there


def on_openvino(onnx_model, threads, order="NCHW", cache=None, precision="f32"):
    """`order` is that of the arrays. `cache` is a folder for the compiled model, which is then given by its path."""
    import openvino

    engine = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    if cache:
        settings["CACHE_DIR"] = cache
    model = onnx_model if cache else engine.read_model(onnx_model)
    if order != "NCHW":
        steps = openvino.preprocess.PrePostProcessor(model)
        for port in (steps.input(), steps.output()):
            port.tensor().set_layout(openvino.Layout(order))
            port.model().set_layout(openvino.Layout("NCHW"))
        model = steps.build()
    request = engine.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer(x, share_inputs=True, share_outputs=True)[0]


def on_onnxruntime(onnx_model, threads, is_exact=False):
    """Unless it `is_exact`, its sums of bytes can saturate."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if is_exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(onnx_model, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, x if isinstance(x, dict) else {"data": x})[0]
