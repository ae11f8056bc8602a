"""One module for each family of data set layouts."""
