"""Reading a checkpoint, and the one decoder that runs every family."""
