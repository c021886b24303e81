"""What all families of operators share: backends, the fast-path gate, values, indices, storage and caches."""
