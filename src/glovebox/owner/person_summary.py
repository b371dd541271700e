"""What a grant's summary adds when a person is the unit of privacy."""

from glovebox.owner.persons import RowChoice
from glovebox.sealed.grant import Policy
from glovebox.sealed.header import Header


def summarize_choice(table: Header, policy: Policy, choice: RowChoice) -> list[str]:
    """Which rows count. The figures are for the owner alone."""
    person, limit = policy.person, policy.max_rows
    causes = []
    if choice.rows_over_limit:
        causes.append(f"{choice.rows_over_limit:,} over that limit")
    if choice.rows_without_person:
        causes.append(f"{choice.rows_without_person:,} with no known {person!r}")
    left_out = choice.rows_over_limit + choice.rows_without_person
    effect = f"That leaves out {left_out:,} of the {table.rows:,} rows: {' and '.join(causes)}."
    lines = [
        f"The table has {_counted(choice.persons, 'person')}, and the most that one has is "
        f"{_counted(choice.most_rows, 'row')}. Private statistics and models use at most "
        f"{_counted(limit, 'row')} of each, chosen at random. "
        f"{effect if left_out else 'No row is left out.'} Keep these figures to yourself: the "
        "host sees only the column's name and --max-rows."
    ]
    if 2 * left_out > table.rows:
        lines.append(
            f"WARNING: most rows are left out. Check that {person!r} tells persons apart, and that "
            "--max-rows is about as many rows as a person usually has."
        )
    if limit >= 2 * choice.most_rows:
        lines.append(
            "The noise in statistics grows with --max-rows, so a lower one would make them more "
            "accurate."
        )
    if any(column.name == person and column.categories for column in table.columns):
        lines.append(
            f"WARNING: {person!r} is a column of categories, whose number is public and so tells "
            "how many persons there are. To hide that, seal it as a column of ids."
        )
    return lines


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
