"""Values: descriptions of tensors, which later operators extend and the first reader computes."""
