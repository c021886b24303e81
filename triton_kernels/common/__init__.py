"""The launch path, and the device functions and records that several families of kernels share."""
