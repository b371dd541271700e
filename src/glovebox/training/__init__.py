"""Training for any framework: state, steps, batches, private runs and checkpoints."""
