"""What a node's drivers and tools say of its devices and ports. Reading opens no device."""
