"""The papers' claims, judged on a study's results."""
