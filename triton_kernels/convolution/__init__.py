"""The kernel for depthwise convolutions."""
