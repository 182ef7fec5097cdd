"""The file formats. `catalog` has a record for each, which leads to its package."""
