"""How a convolution runs: the rewrites that shrink it, and the layout that is fastest for its kind."""
