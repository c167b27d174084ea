"""What a user gives an analysis: prompts, positions, parts and options."""
