"""The ops that only TensorFlow's gradients use."""
