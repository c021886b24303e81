"""The one kind of convolution that memory limits: the depthwise one."""
