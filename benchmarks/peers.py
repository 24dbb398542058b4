"""An ONNX model on the other inference runtimes, in float32, as functions from a NumPy array to a NumPy array."""

import sys

sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # its usage reporting starts there


def on_openvino(onnx_model, threads, order="NCHW", cache=None):
    """`order` is that of the arrays. `cache` is a folder for the compiled model, which is then given by its path."""
    import openvino

    engine = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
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
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def on_onnxruntime(onnx_model, threads):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(onnx_model, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"data": x})[0]
