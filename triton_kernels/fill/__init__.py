"""The kernels that fill a view, a table of views, or the parts of a view that indices select."""
