"""One module a kind of device. Nothing outside this package names a vendor."""
