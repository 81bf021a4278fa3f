"""The CUDA backend. Launching a decoding step's many small kernels takes longer than running them.

So the network and the search's bookkeeping both run on the device, in tensors that keep their shape and address, and
each step is one replay of a CUDA graph. The search gives the results of `decoding.search`, which tests verify.
"""
