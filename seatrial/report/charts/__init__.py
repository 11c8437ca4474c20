"""The pages' charts, a module for each stage."""
