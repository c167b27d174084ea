"""Claims about a circuit, and their tests."""
