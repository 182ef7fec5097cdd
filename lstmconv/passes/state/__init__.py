"""A model's recurrent state: finding it, and changing how it is held."""
