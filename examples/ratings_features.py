"""From (user, movie, time, rating) to the features of a rating model, with nothing joined or indexed by hand."""

import polars as pl

import fieldwise as fw

ratings = pl.DataFrame(
    {
        "user": ["A", "A", "A", "B", "B", "C", "C"],
        "movie": ["M1", "M2", "M3", "M3", "M4", "M1", "M3"],
        "time": ["2024-01-10", "2024-02-05", "2024-04-20", "2023-05-02", "2023-08-15", "2023-09-09", "2023-12-24"],
        "rating": [5, 3, 1, 4, 5, 1, 5],
    }
)
model = fw.FMRegressor(
    columns={
        "time": fw.Timestamp(parts=["month_number"]),  # the earliest record's month is 1
        "rated": fw.History("user", "movie", "time", mode="all"),  # all the user's movies, and the previous one
    }
).fit(ratings, "rating")

if __name__ == "__main__":
    for (row,), entries in model.encode(ratings).group_by("row", maintain_order=True):
        print(row, ", ".join(f"{feature}: {value:.2g}" for _, _, feature, value in entries.iter_rows()))
