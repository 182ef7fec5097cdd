"""Looking inside two models: their layers, and probes aimed at what those reveal."""
