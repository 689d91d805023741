"""Files and data sets, read into arrays."""
