"""A ladder of small models gives a scaling law, which sizes the full run."""
