"""What can be learnt from a fitted model: metrics, explanations, recommendations."""
