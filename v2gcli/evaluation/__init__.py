"""Metrics, corruptions, train/test leakage and the linear SVM."""
