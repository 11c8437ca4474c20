"""What runs on a device. A worker reads a job file and writes events."""
