"""The data structures that readers, the store, transforms and networks exchange."""
