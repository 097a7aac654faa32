"""`jaxprof convert`: writes one .tflite file of one model or several, and describes it."""
