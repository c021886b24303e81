"""The kernels that copy a tensor into a padded, reshaped or ragged result, and those of their gradients."""
