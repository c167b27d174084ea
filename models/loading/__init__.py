"""Opening checkpoints that others saved: finding them, reading them safely, naming their parts."""
