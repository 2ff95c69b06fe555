"""Scoring a few rows at a time, and the HTTP server."""
