"""What each head attends to, and what is lost without it."""
