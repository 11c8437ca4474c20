"""The screen: burns nodes and links in, and names the bad ones."""
