"""One row of 5 features in 4 fields, and the 10 pair terms of its field-aware score."""

from itertools import combinations

import fieldwise as fw

rows = [
    {"user": "A", "movie": "B", "genres": ["Comedy", "Drama"], "price": 9.99},
    {"user": "C", "movie": "D", "genres": ["Drama"], "price": 14.5},
]
model = fw.FFMClassifier(columns={"price": fw.Binned(edges=[5, 10, 20])}).fit(rows, [1, 0])

entries = [
    (name, model.field_names_.index(field), model.feature_names_.index(name), value)
    for _, field, name, value in model.encode(rows[:1]).iter_rows()
]
linear = model.intercept_ + sum(model.coef_[j] * x for _, _, j, x in entries)
pairs = {
    (first, second): model.factors_[i, g] @ model.factors_[j, f] * x * z
    for (first, f, i, x), (second, g, j, z) in combinations(entries, 2)
}

if __name__ == "__main__":
    for (first, second), term in pairs.items():
        print(f"{term:+.4f}  {first} × {second}")
    print(f"linear + pairs = {linear + sum(pairs.values()):.4f}; the model says {model.decision_function(rows)[0]:.4f}")
