"""The built-in studies. Each is a module whose `build_design` takes the scale."""
