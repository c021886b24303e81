"""The kernels of the norms, forward and backward, and of the bias and residual that follow a convolution."""
