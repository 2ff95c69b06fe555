"""Column kinds, their inference, and the encoder that turns tables into Rows."""
