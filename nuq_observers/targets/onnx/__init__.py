"""ONNX that runtimes run fast."""
