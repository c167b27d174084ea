"""One self-contained page for a folder of results. It is made from the files alone."""
