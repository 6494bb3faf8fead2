"""The cache folder's files, and bundles of them."""
