"""Train and run ordinary TensorFlow/Keras models on data you cannot see."""
