"""A generated text-to-SQL task that needs no download."""

from __future__ import annotations

import itertools
import random
from dataclasses import dataclass

from kit.rewards import sql_result
from kit.seeds import seed_of
from kit.tasks.questions import QuestionTask, owns
from kit.types import Problem, Reward

# Without examples, a small model explains at length and is never right. They are the same in every
# prompt, so a step computes them once, and their tables are in no problem.
_EXAMPLES = {
    "Table farms(land_area, soil_type, cow_count)\n"
    "Select the sum of cow_count from farms where land_area is at least 250 and soil_type is "
    "'clay'.": "SELECT SUM(cow_count) FROM farms WHERE land_area >= 250 AND soil_type = 'clay';",
    "Table songs(play_count, music_style, chart_year)\n"
    "Select music_style and the average play_count from songs where chart_year is after 1995, "
    "grouped by music_style.": (
        "SELECT music_style, AVG(play_count) FROM songs WHERE chart_year > 1995 "
        "GROUP BY music_style;"
    ),
    "Table lakes(max_depth, lake_name, water_type, shore_length)\n"
    "Show lake_name and max_depth from lakes where shore_length is at most 480 and water_type is "
    "'salt', sorted by max_depth ascending.": (
        "SELECT lake_name, max_depth FROM lakes WHERE shore_length <= 480 AND water_type = 'salt' "
        "ORDER BY max_depth ASC;"
    ),
    "Table pets(pet_name, birth_year, home_town, vet_bill)\n"
    "Select pet_name and vet_bill from pets where home_town is 'York' and birth_year is before "
    "2019, sorted by vet_bill descending.": (
        "SELECT pet_name, vet_bill FROM pets WHERE home_town = 'York' AND birth_year < 2019 "
        "ORDER BY vet_bill DESC;"
    ),
}

# Each table has a name for its rows, a category, a year and two amounts.
_TABLES = {
    "employees": "last_name office_city hire_year base_pay sick_days",
    "products": "product_name brand_color launch_year unit_price units_sold",
    "books": "book_title text_language print_year page_count copies_sold",
    "students": "student_name home_country start_year exam_score credit_hours",
    "cars": "model_name paint_color build_year top_speed sale_price",
    "hotels": "hotel_name host_city opening_year room_count night_rate",
    "films": "film_title audio_language release_year run_time ticket_sales",
    "players": "player_name birth_country debut_year goal_count match_count",
    "orders": "buyer_name delivery_city order_year item_count net_amount",
    "ships": "ship_name flag_country launch_year crew_size cargo_weight",
    "courses": "course_title class_language first_year seat_count course_fee",
    "bikes": "owner_name frame_color purchase_year trip_count repair_cost",
}
_CATEGORIES = {
    "city": ("Paris", "London", "Berlin", "Madrid", "Tokyo", "Boston", "Rome", "Delhi"),
    "color": ("red", "blue", "green", "black", "white", "yellow", "orange", "brown"),
    "country": ("France", "Japan", "Brazil", "Canada", "India", "Spain", "Egypt", "Italy"),
    "language": ("English", "French", "German", "Spanish", "Arabic", "Chinese", "Greek", "Dutch"),
}
_AMOUNT_WORDS = {
    "above": ">",
    "more than": ">",
    "greater than": ">",
    "below": "<",
    "less than": "<",
    "under": "<",
    "at least": ">=",
    "at most": "<=",
}
_YEAR_WORDS = {
    "after": ">",
    "later than": ">",
    "before": "<",
    "earlier than": "<",
    "at least": ">=",
}
_ORDERS = {"descending": "DESC", "ascending": "ASC"}
_AGGREGATES = {"average": "AVG", "sum of": "SUM"}


@dataclass(frozen=True)
class _Clause:
    """A part of a question, and the SQL that it stands for."""

    words: str
    sql: str


class SqlTask(QuestionTask):
    """Write a query that filters a table, and sorts, sums or groups it.

    The prompt shows the table's columns. Its rows are hidden, and serve to check the query.
    """

    name = "sql"
    max_new_tokens = 48
    rewards = (Reward(sql_result()),)
    example_turns = tuple(
        {"role": role, "content": text}
        for words, query in _EXAMPLES.items()
        for role, text in (("user", words), ("assistant", query))
    )

    def __init__(self, system: str = "Reply with one SQL query.") -> None:
        self.system = system

    def problem(self, split: str, level: int, index: int) -> Problem:
        rng = random.Random(seed_of(self.name, split, level, index))
        while True:
            data = _generate(rng)
            if owns(split, data["answer"]):  # by the query, so that no rewording crosses splits
                return Problem(split, level, index, data)

    def introduction(self, levels: int) -> str:
        return (
            "The model turns a question about a table into an SQL query. A query is right if it "
            "returns the same rows as the expected one."
        )

    def mark(self, problem: Problem, reply: str) -> float | None:
        score: float | None = SqlTask.rewards[0].function(reply, **problem.data)
        return score


def _generate(rng: random.Random) -> dict[str, str]:
    table = rng.choice(list(_TABLES))
    label, category, year, *amounts = columns = _TABLES[table].split()
    kinds = rng.sample(_CATEGORIES[category.partition("_")[2]], 3)
    limited = rng.choice([year, *amounts])
    limit = rng.randrange(1990, 2024) if limited == year else rng.randrange(100, 1000, 10)
    phrase, operator = rng.choice([*(_YEAR_WORDS if limited == year else _AMOUNT_WORDS).items()])
    bound = _Clause(f"{limited} is {phrase} {limit}", f"{limited} {operator} {limit}")
    match = _Clause(f"{category} is '{kinds[0]}'", f"{category} = '{kinds[0]}'")
    amount = rng.choice([name for name in amounts if name != limited])
    question = _question(rng, table, label, category, amount, bound, match)

    # Each kind has rows on both sides of the limit and at it, so a wrong condition shows. Amounts
    # go up and down from row to row, so a missing sort shows too.
    rows = []
    for number, (kind, step) in enumerate(itertools.product(kinds, (-9, -4, -1, 0, 1, 4, 9))):
        values = [f"{table[:-1]} {number}", kind, rng.randrange(1990, 2024)]
        values += [round(rng.uniform(100, 500) + 500 * (number % 2), 2) for _ in amounts]
        row = dict(zip(columns, values, strict=True))
        rows.append(tuple((row | {limited: limit + step}).values()))
    declared = ", ".join(f"{c} {'TEXT' if c in (label, category) else 'NUMERIC'}" for c in columns)
    inserted = ", ".join(map(repr, rows))
    shown = ", ".join(rng.sample(columns, len(columns)))
    # Some questions name the columns in plain words, so that the table's line has to be read.
    words = question.words.replace("_", " ") if rng.random() < 0.25 else question.words
    return {
        "prompt": f"Table {table}({shown})\n{words}",
        "answer": question.sql,
        "schema": f"CREATE TABLE {table} ({declared}); INSERT INTO {table} VALUES {inserted};",
    }


def _question(
    rng: random.Random,
    table: str,
    label: str,
    category: str,
    amount: str,
    bound: _Clause,
    match: _Clause,
) -> _Clause:
    first, second = rng.sample([bound, match], 2)
    both = _Clause(f"{first.words} and {second.words}", f"{first.sql} AND {second.sql}")
    word, function = rng.choice([*_AGGREGATES.items()])
    direction, order = rng.choice([*_ORDERS.items()])
    verb = rng.choice(("Select", "Show", "List", "Find"))
    listing = _Clause(
        f"{verb} {label} and {amount} from {table} where {both.words}, "
        f"sorted by {amount} {direction}.",
        f"SELECT {label}, {amount} FROM {table} WHERE {both.sql} ORDER BY {amount} {order};",
    )
    summing = _Clause(
        f"{verb} the {word} {amount} from {table} where {both.words}.",
        f"SELECT {function}({amount}) FROM {table} WHERE {both.sql};",
    )
    grouping = _Clause(
        f"{verb} {category} and the {word} {amount} from {table} where {bound.words}, "
        f"grouped by {category}.",
        f"SELECT {category}, {function}({amount}) FROM {table} WHERE {bound.sql} "
        f"GROUP BY {category};",
    )
    return rng.choice((listing, listing, summing, grouping))
