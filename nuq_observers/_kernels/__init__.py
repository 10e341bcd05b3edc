"""The kernels: plain tensors in and out, on the reference or on a native backend."""
