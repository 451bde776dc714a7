"""Every op in plain torch, sharing no code with the kernels. Used to check them, never to serve."""
