"""What `minillm bench` and the scripts in benchmarks/ are made of. Only the command is public."""
