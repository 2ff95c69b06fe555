"""What plots and pages call each metric, and how to read it."""

from fieldwise.objectives.queries import TOP

METRICS = {
    "auc": ("AUC", "0.5 is chance, 1 is perfect"),
    "logloss": ("Log loss", "lower is better"),
    "normalized_entropy": ("Normalised entropy", "a constant scores 1"),
    "calibration_ratio": ("Calibration ratio", "predicted ÷ observed rate"),
    "calibration_error": ("Calibration error", "mean gap from perfect"),
    "rmse": ("RMSE", "lower is better"),
    "mae": ("MAE", "lower is better"),
    "r2": ("R²", "a constant scores 0"),
    "deviance": ("Deviance", "lower is better"),
    "pinball": ("Pinball loss", "lower is better"),
    "coverage": ("Coverage", "targets at or below the prediction"),
    "accuracy": ("Accuracy", "the most probable class is right"),
    "macro_f1": ("Macro F1", "each class counts the same"),
    "top_k_accuracy": ("Top-k accuracy", "the class is among the first {top}"),
    "ndcg_loss": (f"1 − NDCG@{TOP}", "lower is better"),
    "ndcg": (f"NDCG@{TOP}", "1 is the best order"),
    "map": ("MAP", "mean average precision"),
    "mrr": ("MRR", "1 ÷ the rank of the first relevant row"),
}


def title_of(metric: str) -> str:
    return METRICS.get(metric, [metric])[0]
