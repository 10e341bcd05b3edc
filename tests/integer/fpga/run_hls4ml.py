"""Takes a folder with model.onnx and input.npy, and writes output.npy from the C++ simulation."""

import sys
from pathlib import Path

import hls4ml
import numpy as np
import onnx

folder, io_type = Path(sys.argv[1]), sys.argv[2]
model = onnx.load(folder / "model.onnx")
config = hls4ml.utils.config_from_onnx_model(model, backend="Vitis", default_precision="fixed<9,9>")
project = hls4ml.converters.convert_from_onnx_model(
    model, output_dir=str(folder / "hls"), backend="Vitis", io_type=io_type, hls_config=config
)
project.compile()
np.save(folder / "output.npy", project.predict(np.load(folder / "input.npy")))
