"""Torch operators for point clouds.

The top-level modules define each operator's interface. `backend.dispatch_operator` forwards a call to one of three back
ends: reference.py (plain torch, for any device and for export), cpu/ (numba) or triton/ (CUDA).
"""
