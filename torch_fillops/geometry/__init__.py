"""Pure integer logic: from sizes, strides and addresses to the layouts that the kernels take. It needs no device."""
