"""The TensorBoard plugin. It imports neither torch nor Lightning."""
