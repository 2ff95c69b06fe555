"""The two passes over a table, and the encoded rows that they leave for a solver."""
