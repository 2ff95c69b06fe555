"""Lists of the best items for users, and the vectors behind them."""
