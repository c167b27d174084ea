"""How studies and commands run each analysis, table it and draw it. `catalogue` lists them."""
