"""Running a model while its activations are read or replaced."""
