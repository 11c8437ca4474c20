"""Finds a PDF's lines, columns, tables and paragraphs from where its characters stand."""
