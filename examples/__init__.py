"""Programs that show the package in use. The tests run each of them."""
