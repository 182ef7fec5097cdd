"""Tables and audio: rows in time, which are cut into a model's windows."""
