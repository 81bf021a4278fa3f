"""The ONNX backend, for CPUs, where dispatching a step's operators from Python takes about as long as running them.

ONNX Runtime runs a whole step in one call, with packed fp32 or int8 weights, and without the GIL.
Reading order: graph_builder, quantization, tracer, attention, shortlist, model, decoder, backend.
"""
