"""Pictures with captions: reading the user's, drawing seeded ones, and preparing either."""
