import sqlite3
from contextlib import closing

import pytest

import kit
from kit.hub.jobs import pickling
from kit.hub.jobs.dependencies import Dependencies
from kit.rewards import sql_result
from kit.rewards.hashes import hashes
from kit.rewards.origin import origin
from kit.rubric import Rubric
from kit.types import Reply, Sample

SHOP = """PRAGMA foreign_keys=OFF; BEGIN TRANSACTION;
CREATE TABLE items (name TEXT, kind TEXT, price REAL);
INSERT INTO items VALUES ('pen', 'office', 0.1), ('ink', 'office', 0.2), ('jam', 'food', 0.3),
  ('tea', 'food', 4), (CAST(x'e9' AS TEXT), NULL, 4);
COMMIT;"""
CHEAP = "SELECT name FROM items WHERE price < 1"


@pytest.fixture
def file(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "my shop?#.db")) as database:
        database.executescript(SHOP)
    return path


@pytest.fixture(params=["file", "text"])
def pay(request, file):
    reward = sql_result(file if request.param == "file" else None, seconds=0.05)
    return lambda reply, answer=CHEAP: reward(reply, answer, schema=SHOP)


@pytest.mark.parametrize(
    "reply",
    [
        "select i.NAME as n from items i where not price >= 1 order by name; -- cheap ones",
        f"Here it is:\n```sql\n{CHEAP};\n```\nIt gives:\n```\npen\n```",
        f"```SQL\r\n{CHEAP}\r\n```",
        f"```{CHEAP}```",
        f"<think>```sql\nSELECT 1\n```</think><answer>{CHEAP}</answer>",
        f"WITH cheap AS ({CHEAP}) SELECT * FROM cheap",
    ],
)
def test_an_equivalent_query_earns_one(pay, reply):
    assert pay(reply) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "-- nothing",
        "I don't know.",
        "SELECT name FROM items",
        "SELECT name, price FROM items WHERE price < 1",
        f"{CHEAP} UNION ALL SELECT 'pen'",
        f"{CHEAP}; SELECT 1",
        "VALUES ('pen'), ('ink'), ('jam')",
        "SELECT '\0'",
        "SELECT '\ud83d'",
    ],
    ids=ascii,
)
def test_another_result_earns_nothing(pay, reply):
    assert pay(reply) == 0


@pytest.mark.parametrize(
    ("answer", "paid"),
    [
        (f"{CHEAP} order\nby price", 0),
        (f"{CHEAP} ORDER BY (price)", 0),
        (f"SELECT * FROM ({CHEAP} ORDER BY price)", 1),
        (f"{CHEAP} AND name != 'order by' -- order by", 1),
    ],
)
def test_row_order_counts_only_where_the_reference_orders(pay, answer, paid):
    assert pay(f"{CHEAP} ORDER BY price DESC", answer) == paid


def test_rounding_and_text_that_is_not_utf8_are_no_difference(pay):
    assert pay("SELECT 0.3 FROM items LIMIT 1", "SELECT SUM(price) FROM items WHERE price < .3")
    assert pay("SELECT name, kind, price FROM items", "SELECT * FROM items")


def test_a_reply_changes_no_file(pay, file):
    before, other = file.read_bytes(), file.with_name("other.db")
    for reply in (
        "DELETE FROM items WHERE price < 1 RETURNING name",
        "WITH x AS (SELECT 1) UPDATE items SET price = 0",
        "DROP TABLE items",
        f"ATTACH '{other}' AS other",
        f"VACUUM INTO '{other}'",
        "PRAGMA journal_mode = WAL",
        f"{CHEAP} AND EXISTS (SELECT 1 FROM pragma_table_info('items'))",
    ):
        assert pay(reply) == 0
    assert pay(CHEAP) == 1
    assert file.read_bytes() == before and [*file.parent.iterdir()] == [file]


def test_an_endless_or_huge_query_is_stopped(pay):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"
    assert pay(endless.format("COUNT(*)")) == pay(endless.format("i")) == 0
    assert pay(f"{CHEAP} AND length(hex(zeroblob(100)))") == 1
    assert pay(f"{CHEAP} AND length(hex(zeroblob(1000000)))") == 0


def test_a_result_of_nothing_pays_only_the_same_query(pay):
    for shown, trivial in (
        ("name", "name FROM items WHERE 0"),
        ("COUNT(*)", "0 FROM items LIMIT 1"),
    ):
        answer = f"SELECT {shown} FROM items WHERE price > 9"
        assert pay(f"select {shown} as n from items i where i.price>9;", answer) == 1
        assert pay(answer.replace("9", "8"), answer) == pay(f"SELECT {trivial}", answer) == 0


def test_a_schema_without_rows_still_tells_queries_apart():
    row = {"Context": "CREATE TABLE head (id INTEGER PRIMARY KEY, age INTEGER, state VARCHAR)"}
    answer = 'SELECT COUNT(*) FROM head WHERE age > 56 AND state = "New York"'
    reward = sql_result(column="context")
    same = "SELECT COUNT(id) FROM head WHERE state = 'New York' AND 56 < age"
    assert reward(same, answer, **row) == 1
    for wrong in ("SELECT 0", same.replace("<", "<="), same.replace("New ", ""), same[:-13]):
        assert reward(wrong, answer, **row) == 0


def test_a_row_that_cannot_be_checked_gives_none_and_says_why(tmp_path):
    reward = sql_result()
    assert reward(CHEAP, None, schema=SHOP) is None
    for schema, answer, reason in (
        (SHOP, "SELECT cost FROM items", "no such column: cost"),
        (SHOP, "DELETE FROM items", "not authorized"),
        (None, CHEAP, "creates no table"),
        (f"ATTACH '{tmp_path / 'x.db'}' AS x; {SHOP}", CHEAP, "authoriz"),
        (f"{SHOP} VACUUM INTO '{tmp_path / 'x.db'}'", CHEAP, "authoriz"),
    ):
        with pytest.warns(RuntimeWarning, match=reason):
            assert reward(CHEAP, answer, schema=schema) is None
    assert not [*tmp_path.iterdir()]


def test_mistakes_are_named(tmp_path):
    (tmp_path / "text.db").write_text("name,price\n" * 20)
    for name in ("text.db", "missing.db"):
        with pytest.raises(kit.KitError, match=f"can't open .*{name}"):
            sql_result(tmp_path / name)
    with pytest.raises(kit.KitError, match=r"column `schema`.*are: sql_context"):
        sql_result()(CHEAP, CHEAP, sql_context=SHOP)


def test_it_passes_the_audit_on_a_table(file):
    rows = [
        {"question": f"Add {n} to each price.", "answer": f"SELECT price + {n} FROM items"}
        for n in range(20)
    ]
    assert not kit.audit(kit.load_task(rows), [sql_result(file)]).findings


def test_on_a_table_of_schemas_an_equivalent_query_is_a_success(tmp_path):
    line = '{0} or more?,"CREATE TABLE t (name, age)",SELECT name FROM t WHERE age >= {0}\n'
    path = tmp_path / "sql.csv"
    path.write_text("question,context,answer\n" + "".join(map(line.format, range(20))))
    task = kit.load_task(path, rewards=[sql_result(column="context")])
    assert not kit.audit(task).findings
    row = task.problem("train", 0, 0).data
    for ending, solved in ((" AND 1", True), (" AND 0", False)):
        sample = Sample([], Reply(row["answer"] + ending), row)
        assert Rubric(task).mark([sample])[0].success == solved


def test_an_edited_database_is_noticed_and_a_moved_one_is_not(file):
    before = hashes(sql_result(file))
    file = file.rename(file.with_name("moved.db"))
    assert hashes(sql_result(file)) == before
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE items SET price = 2")
    assert hashes(sql_result(file)) != before


def test_a_recipe_and_a_job_make_it_again(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    reward, needed = sql_result(file), Dependencies([])
    expression, _ = origin(kit.Reward(reward), kit.Task())
    assert eval(expression)(CHEAP, CHEAP) == 1 and str(file.parent) not in expression
    with pytest.raises(kit.KitError, match="pass files="):
        pickling.dumps(reward, "It", needed, {})
    needed.add_path(file)
    sent = pickling.dumps(reward, "It", needed, {})
    (home := file.parent / "job").mkdir()
    file.rename(home / file.name)
    monkeypatch.chdir(home)
    assert pickling.loads(sent)(CHEAP, CHEAP) == 1


def test_made_up_rows_tell_the_extremes_of_columns_and_filters_apart():
    context = (
        "CREATE TABLE people (id INT, city TEXT, age INT, pay INT);"
        "CREATE TABLE pets (owner INT, size INT, cost INT)"
    )
    same, joined = sql_result(column="context"), "people JOIN pets ON pets.owner = people.id"
    for extreme in ("MIN", "MAX"):
        for reference, right, wrong in (
            ("(age) FROM people", "(p.age) FROM people p", "(pay) FROM people"),
            ("(age) FROM people WHERE city = 'Rome'", None, "(age) FROM people"),
            (f"(size) FROM {joined}", "(size) FROM pets, people WHERE id = owner", None),
            (f"(size) FROM {joined}", None, f"(cost) FROM {joined}"),
        ):
            for query, mark in ((right, 1), (wrong, 0)):
                queries = (f"SELECT {extreme}{one}" for one in (query, reference))
                assert query is None or same(*queries, context=context) == mark, query


def test_json_each_reads_like_any_table_but_is_no_way_to_guess():
    context = """CREATE TABLE pets (tags TEXT); INSERT INTO pets VALUES ('["a", "b"]');"""
    same, query = sql_result(column="context"), "SELECT value FROM pets, json_each(tags)"
    assert same(query.lower(), query, context=context) == 1
    assert same("""SELECT value FROM json_each('["a", "b"]')""", query, context=context) == 0


@pytest.mark.parametrize("ending", ["", ";", " LIMIT 2 -- two", " LIMIT 3 OFFSET 2", " LIMIT 3, 2"])
def test_rows_that_tie_may_come_in_any_order(ending):
    context = "CREATE TABLE t (name, age); INSERT INTO t VALUES "
    context += "('a', 1), ('b', 2), ('c', 2), ('d', 2), ('e', 3)"

    def mark(order):
        query, reference = (f"SELECT name FROM t ORDER BY {by}{ending}" for by in (order, "age"))
        return sql_result(column="context")(query, reference, context=context)

    assert (mark("age, name DESC"), mark("age, name"), mark("age DESC")) == (1, 1, 0)
