"""Results as `xarray.Dataset`s: making, joining, slicing and storing them."""
