"""Studies: from a TOML file to trained runs, results, figures and findings."""
