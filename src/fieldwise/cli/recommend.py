"""fieldwise recommend."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fieldwise.cli.options import DEFAULT_READING, Names, OptionalOutput, Reading, Threads, check_output
from fieldwise.errors import FieldwiseError, listed, quoted, warn
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.recommend.lists import recommend_in_blocks
from fieldwise.recommend.recommender import recommender_of
from fieldwise.recommend.vectors import similar_items
from fieldwise.tables.output import write_frames

# By its name and not by its presence, so that a mistyped file is an error and not an id that excludes nothing.
_TABLE_NAME = re.compile(r"\.(csv|tsv|txt|dat|parquet|jsonl|ndjson|npz)(\.(gz|bz2|xz))?$", re.IGNORECASE)


def _context(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise FieldwiseError(f"--context takes COLUMN=VALUE, such as device=phone; got {quoted(pair)}.")
    return dict(pair.split("=", 1) for pair in pairs)


def _files_among(values: list[str]) -> list[str]:
    """Gives the values of --exclude if they are files, and none if they are ids."""
    files = [value for value in values if _TABLE_NAME.search(value)]
    if files and len(files) < len(values):
        raise FieldwiseError(f"--exclude takes either ids or files, such as {quoted(files[0])}, not both.")
    return files


def run(
    model: Path,
    files: list[str] | None = None,
    /,
    *,
    ids: Annotated[list[str] | None, Parameter(name="--for", consume_multiple=True)] = None,
    like: Names = None,
    top: int = 10,
    context: Names = None,
    candidates: str | None = None,
    exclude: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    keep: Names = None,
    seen: Names = None,
    include_seen: bool = False,
    user: str | None = None,
    item: str | None = None,
    output: OptionalOutput = None,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """List each user's best unseen items, with their rank and score.

    Parameters
    ----------
    model
        A model file.
    files
        A row for each list: the user, and any user or context columns. By default, every user of training.
    ids
        The ids of users, in place of files.
    like
        The ids of items. List the items most like them instead.
    top
        The length of each list; by default 10.
    context
        Values for all lists, such as device=phone.
    candidates
        A file of the items to choose from, which may describe them. By default, every item of training.
        With the user column too, each user has their own.
    exclude
        Items to leave out: their ids, or files. A file with the user column too leaves out just those pairs.
    keep
        Columns of the candidates to copy, such as a title.
    seen
        Files of rows that the model was not trained on. Their items are left out too, and an FM fits the users to them.
    include_seen
        Leave nothing out.
    user
        The column of user ids, for a model that was trained without it. --seen is then its training files.
    item
        The column of item ids, for such a model.
    output
        A CSV, JSON Lines or Parquet file; by default CSV goes to stdout.
    """
    excluded_files = _files_among(exclude or [])
    check_output(output, [model, *(files or []), *(seen or []), *filter(None, [candidates]), *excluded_files])
    if ids and files:
        raise FieldwiseError("Name the users either in files or with --for, not both.")
    if like and (ids or files or context or seen or include_seen or user or item):
        raise FieldwiseError(
            "--like compares items, whoever the user. It takes only --top, --candidates, --exclude and --keep."
        )
    fitted, n_threads = Model.load(model), thread_count(threads)
    offered = reading.files([candidates]) if candidates else None
    excluded = reading.files(excluded_files) if excluded_files else exclude
    if like:
        write_frames([similar_items(fitted, like, top, offered, keep or (), n_threads, excluded)], output)
        return
    if ids and not (seen or user or item):
        numbers = recommender_of(fitted, n_threads).queries(ids)[1]
        if unknown := [name for name, number in zip(ids, numbers, strict=True) if number < 0]:
            warn(f"Training had no user {listed(unknown)}, so the list is a stranger's. Give their rows with --seen.")
    lists = recommend_in_blocks(
        fitted,
        reading.files(files) if files else ids,
        top,
        context=_context(context or []),
        candidates=offered,
        exclude=excluded,
        keep=keep or (),
        seen=reading.files(seen) if seen else None,
        include_seen=include_seen,
        user=user,
        item=item,
        n_threads=n_threads,
    )
    write_frames(lists, output)
