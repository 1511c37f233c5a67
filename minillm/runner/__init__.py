"""The device's side: the requests' rows, the step and its CUDA graphs."""
