"""The one-row path: encodes rows that come as dicts, without building a frame."""
