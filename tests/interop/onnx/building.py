"""Small ONNX models, written in the format's text syntax."""

import numpy as np
import onnx
import onnxruntime

from meganeura.interop.onnx import load_onnx


def parse(text, opset=18, **initializers):
    """`text` is a graph from its inputs on, and then any functions, which are in the domain "local"."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> model {text}')
    for name, value in initializers.items():
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def loaded(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return load_onnx(folder / "model.onnx")


def run_onnxruntime(model, *arrays):
    """Of a model, or of the one at a path."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(given, options)
    return session.run(None, {declared.name: x for declared, x in zip(session.get_inputs(), arrays)})
