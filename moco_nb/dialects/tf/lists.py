"""TensorList and TensorArray."""
