"""Keys, manifests, locks and arrays."""
