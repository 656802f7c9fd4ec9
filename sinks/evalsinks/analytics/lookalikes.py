"""Heuristics for tables: columns named like a run's that mean something else, and labels spelled two ways."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence

from duckdb import DuckDBPyRelation

from evalsinks.analytics.schema import Column
from evalsinks.integrations.tables import column_key

TARGET = Column("target", False, "What was under test.", "label")
STATUS = Column("status", False, "Why there is no verdict: error, target_error, unverified or skipped.", "label")
MEASUREMENTS = Column("measurements", False, "A run's scores, each with name, value and unit.")
FINDINGS = Column("findings", False, "A run's findings, each with code and severity.")

NOT_A_TARGET = "the column target is not used, as it may hold expected answers; if it names what was under test, \
add --column target=target"
NEAR_LABELS = "column {} has labels that differ only in case, width or a full stop; most reports count them apart"


def settled(
    table: DuckDBPyRelation, schema: Sequence[Column], matched: Mapping[str, str], chosen: Collection[str]
) -> dict[str, str]:
    """`matched`, corrected by what the table's columns hold. The names that the user has `chosen` stay."""
    found, types = dict(matched), dict(zip(table.columns, map(str, table.types), strict=True))
    open_to_doubt = [column for column in schema if column.column_name not in chosen]
    for column in (MEASUREMENTS, FINDINGS):
        if column in open_to_doubt and not types.get(found.get(column.column_name, ""), "").startswith("STRUCT("):
            found.pop(column.column_name, None)
    if STATUS in open_to_doubt and types.get(found.get("passed", "")) == "VARCHAR":
        found.setdefault("status", found["passed"])  # Such a column says `error` where it has no verdict.
    if TARGET in open_to_doubt:
        named, scenario = found.pop("target", None), found.get("scenario_id")
        models = [name for name in types if column_key(name) in ("model", "modelname")]
        if named and scenario and _count_targets(table, named, scenario):
            found["target"] = named
        elif models and scenario and _count_targets(table, models[0], scenario) > 1:
            found["target"] = models[0]  # Or else one model's rows would pass for further trials of another's.
    return found


def _count_targets(table: DuckDBPyRelation, name: str, scenario: str) -> int:
    """The number of targets in the column, or 0 unless its values each occur with most scenarios, as targets do."""
    places = (table.columns.index(each) + 1 for each in (name, scenario))
    pairs = table.select("#{} AS t, #{} AS s".format(*places)).filter("t NOTNULL").distinct()
    count, targets, scenarios = pairs.aggregate("count(*), count(DISTINCT t), count(DISTINCT s)").fetchall()[0]
    return int(targets) if count > max(1, targets * scenarios / 2) else 0


def label_key(label: str) -> str:
    """The label without its case, its letters' width or a final full stop."""
    return unicodedata.normalize("NFKC", label).strip().rstrip(".\0").casefold()


def has_near_values(table: DuckDBPyRelation, column: str) -> bool:
    labels = table.filter(f"{column} NOTNULL").select(column).distinct().fetchall()
    return len({label_key(label) for (label,) in labels}) < len(labels)
