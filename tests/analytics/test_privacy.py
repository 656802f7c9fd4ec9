import json

import pytest

from evalsinks import Redactor, ReportError
from evalsinks.analytics import AnalyticsError
from tests.analytics.helpers import blocks, build, define, numbers, write_csv
from tests.support.secrets import api_key, card_number

KEY, CARD, EMAIL = api_key(), card_number(), "maria.lopez@example.com"
PROSE, WORD = "my daughter has wombatitis fever", "quokka"

LEAKY = """
    report = ReportDefinition(name="Leaky", object_type="Pipeline", safe_columns=["verdict"],
        data_schema=[Column("topic", kind="label"), Column("output"), Column("account", kind="number")])
    @report.computation
    def compute(data, job):
        rows = data.df()
        rows.attrs["kept"] = list(rows["output"])
        text = rows["output"]
        return {
            "rows": rows.assign(verdict="needs work", cut=text.str[10:], shout=text.str.upper()),
            "index": rows.set_index(["output", "topic"]).rename_axis(list(text[:2])),
            "pivot": pd.crosstab(rows["topic"], text),
            "dummies": pd.get_dummies(text),
            "prefixed": pd.get_dummies(rows[["output"]]),
            "words": text.str.get_dummies(" "),
            "levels": rows.assign(n=1).pivot_table(index="topic", columns=["output"], values=["n"]),
            "nested": pd.DataFrame({"a": [[t] for t in text], "b": [{t: (t,)} for t in text],
                                    "c": text.map(str.encode), "d": text.map(ValueError)}),
            "category": text.astype("category").head(1),
            "sql": data.aggregate("list(output), max(output), histogram(output)"),
            text[0]: rows.head(0),
        }
    report.output("all")(lambda raw, job: str({key: (frame.to_csv(), frame.attrs, frame.dtypes.map(repr).tolist())
                                               for key, frame in raw.items()}))
    report.output("chart")(lambda raw, job: px.scatter(raw["rows"], x="output", y="account", color="topic",
                                                       hover_name="shout", hover_data=["cut", "unlisted"]))
    report.output("grid")(lambda raw, job: raw["rows"])
    report.output("pivot")(lambda raw, job: raw["levels"])
"""


@pytest.fixture
def table(tmp_path):
    rows = [("billing", PROSE, 1, "x"), (f"for {EMAIL}", WORD, CARD, f"{PROSE} too"), ("billing", f"use {KEY}", 3, "")]
    return write_csv(tmp_path / f"{EMAIL}.csv", "topic output account unlisted", rows)


def found_in(text, *canaries):
    return [canary for canary in canaries if canary.lower() in text.lower()]


def test_no_content_reaches_the_page_the_numbers_or_the_export(table, tmp_path):
    dashboard = build(define(LEAKY), table)
    assert dashboard.errors == []
    exported = [path.name + path.read_text() for path in dashboard.export(tmp_path / "out")]
    left = [dashboard.html().decode(), dashboard.seal("id", Redactor()).body.decode(), json.dumps(dashboard.numbers())]
    assert found_in("".join(left + exported), "wombatitis", WORD, KEY[-12:], CARD, EMAIL) == []
    grid = blocks(dashboard)["grid"]
    assert grid["withheld"] == ["output", "unlisted", "cut", "shout"]
    assert (grid["columns"], grid["rows"][0]) == (["topic", "account", "verdict"], ["billing", 1, "needs work"])
    assert grid["rows"][1][0].startswith("for [email.")


def test_shown_content_is_scrubbed_and_goes_nowhere_but_the_page(table, tmp_path):
    plain = LEAKY.replace("text.str[10:]", "text").replace("text.str.upper()", "text")
    dashboard = build(define(plain), table, show_content=True)
    assert found_in(dashboard.html().decode(), PROSE, WORD, KEY[-12:], CARD, EMAIL) == [PROSE, WORD]
    for leave in (dashboard.numbers, lambda: dashboard.seal("id", Redactor()), lambda: dashboard.export(tmp_path)):
        with pytest.raises(AnalyticsError, match="local file"):
            leave()


@pytest.mark.parametrize(
    "mistake",
    [
        "float(text[0])",
        "{}[text[1]]",
        "data.select('output::INT').df()",
        "getattr(job, text[1])",
        "exit(text[0])",
        "data.df().query(text[1])",
    ],
)
def test_an_error_quotes_no_content(table, mistake):
    definition = define(f"""
        from sys import exit
        report = ReportDefinition(name="Mine", object_type="Pipeline")
        @report.computation
        def compute(data, job):
            text = data.df()["output"]
            {mistake}
    """)
    dashboard = build(definition, table)
    assert dashboard.errors[0].startswith("mine: mine.py, line 7: ")
    assert found_in(dashboard.html().decode() + str(dashboard.numbers()), "wombatitis", WORD) == []
    shown = build(definition, table, show_content=True)
    assert found_in(shown.html().decode(), "wombatitis", WORD)
    assert found_in(str(shown.errors), "wombatitis", WORD) == []


def test_answers_that_are_numbers_are_still_content(tmp_path):
    table = write_csv(tmp_path / "t.csv", "output expected_answer", [(86753, 86753)])
    assert b"86753" not in build("accuracy", table).html().split(b"</main>")[1].split(b"</script>")[0]


def test_without_content_any_text_passes_scrubbed(tmp_path):
    definition = define(f"""
        report = ReportDefinition(name="Mine", object_type="Pipeline")
        report.computation(lambda data, job: pd.DataFrame({{"Any words at all": ["any text", "{EMAIL}"]}}))
    """)
    rows = numbers(definition, write_csv(tmp_path / "t.csv", "a b", [(1, 2)]))[1]["result"]
    assert [row["Any words at all"][:7] for row in rows] == ["any tex", "[email."]


def test_the_routers_own_rules_apply_too(table):
    sealed = build(define(LEAKY), table).seal("id", Redactor(literals=["needs work"]))
    assert (sealed.kind, sealed.key, b"needs work" in sealed.body) == ("dashboard", "dashboards/id.html", False)
    with pytest.raises(ReportError, match="would be masked"):
        build(define(LEAKY), table).seal(EMAIL, Redactor())
