"""Runs VGG16 once. `python run_once.py init|lean`.

`init` is what users write. `lean` skips the initialiser, whose temporaries raise the peak.
"""

import importlib
import sys

import jax
import numpy as np

model = importlib.import_module("jaxprof.models.vgg16").VGG16()
key, x = jax.random.key(0), np.ones((1, 224, 224, 3), "float32")
if sys.argv[1] == "init":
    variables = model.init(key, x)
else:
    shapes = jax.eval_shape(model.init, key, x)
    variables = jax.tree.map(lambda like: jax.numpy.full(like.shape, 0.001, like.dtype), shapes)
jax.jit(model.apply)(variables, x).block_until_ready()
