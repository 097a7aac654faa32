"""Runs a .tflite file once, as a user's own script would, and prints its use of memory."""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

interpreter = Interpreter(model_path=sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
for each in interpreter.get_input_details():
    interpreter.set_tensor(each["index"], np.ones(each["shape"], each["dtype"]))
interpreter.invoke()
print(Path("/proc/self/status").read_text())
