"""Write the generated tables in examples/data. No row describes a real person, advert or film."""

from pathlib import Path

import numpy as np
import polars as pl

DATA = Path(__file__).parent / "data"
GENRES = ["Action", "Comedy", "Drama", "Horror", "Romance", "Sci-Fi"]
rng = np.random.default_rng(0)


def clicks(n_rows: int) -> pl.DataFrame:
    """Whether an advert is clicked depends mostly on how it suits the user and the site."""
    users, ads, sites, devices = (rng.integers(n, size=n_rows) for n in (60, 25, 8, 3))
    user_tastes, ad_traits, site_tastes = (rng.normal(size=(n, 2)) for n in (60, 25, 8))
    ages, price = rng.integers(16, 70, 60), np.exp(rng.normal(2.5, 0.8, n_rows)).round(2)
    score = ((user_tastes[users] + site_tastes[sites]) * ad_traits[ads]).sum(1) - 0.6 * np.log(price) + 0.4 * devices
    return pl.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "age": ages[users],
            "ad": [f"ad{ad}" for ad in ads],
            "site": [f"site{site}" for site in sites],
            "device": np.array(["desktop", "phone", "tablet"])[devices],
            "price": pl.Series(np.where(rng.random(n_rows) < 0.03, np.nan, price), nan_to_null=True),
            "clicked": (rng.random(n_rows) < 1 / (1 + np.exp(-score))).astype(int),
        }
    )


def films(n_users: int, n_movies: int, per_user: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Users watch, and rate highly, the genres that they like."""
    has_genre = rng.random((n_movies, len(GENRES))).argsort(1) < rng.integers(1, 3, (n_movies, 1))
    firsts = ["Silent", "Crimson", "Distant", "Hollow", "Seventh", "Paper", "Winter", "Electric", "Idle", "Amber"]
    lasts = ["Harbour", "Orchard", "Signal", "Staircase", "Lantern", "Meridian", "Parade", "Compass"]
    movies = pl.DataFrame(
        {
            "movie": np.arange(1, n_movies + 1),
            "title": rng.permutation([f"The {first} {last}" for first in firsts for last in lasts])[:n_movies],
            "genres": ["|".join(np.array(GENRES)[row]) for row in has_genre],
        }
    )
    liking = rng.normal(size=(n_users, len(GENRES))) @ (has_genre / np.sqrt(has_genre.sum(1, keepdims=True))).T
    liking += rng.normal(0, 0.5, n_movies)
    watched = np.argsort(-(1.5 * liking + rng.gumbel(size=liking.shape)), 1)[:, :per_user].ravel()
    users = np.repeat(np.arange(n_users), per_user)
    stars = np.clip(np.round(2.5 + liking[users, watched] + rng.normal(0, 0.5, len(users))), 1, 5).astype(int)
    days = np.datetime64("2024-01-01") + rng.integers(365, size=len(users))
    ratings = pl.DataFrame({"user": users + 1, "movie": watched + 1, "time": days, "rating": stars})
    return ratings.sort("time", "user", "movie"), movies


table = clicks(6000)
ratings, movies = films(150, 80, 20)
for name, frame in {
    "clicks-train": table[:5000],
    "clicks-test": table[5000:],
    "ratings": ratings,
    "movies": movies,
}.items():
    frame.write_csv(DATA / f"{name}.csv")
