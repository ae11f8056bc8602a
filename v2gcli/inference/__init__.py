"""Prediction with trained models, and export of models and arrays."""
