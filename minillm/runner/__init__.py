"""The device's side: request rows, the step function and CUDA graphs."""
