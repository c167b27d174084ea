"""Tasks as users write them down: the table `[task]`, task files, and classes of their own."""
