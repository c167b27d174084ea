"""Side-by-side timings. Run `make bench`, or `make bench ONLY=training`."""
