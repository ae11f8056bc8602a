"""Point-cloud encoders with a common interface (encoder.py), built by name (registry.py)."""
