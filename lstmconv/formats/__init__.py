"""The file formats. `registry` finds the one for a file; each package provides `base.Format`."""
